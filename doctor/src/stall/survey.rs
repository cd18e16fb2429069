//! Listing a dataset, and choosing the part that the epochs read.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::loader::Run;
use super::{Error, Job, Survey, on};

const MAX_FILES: usize = 1_000_000;
/// Once it has found a file, it lists no further folder after this long.
const MAX_TIME: Duration = Duration::from_secs(30);
const SIZE_CLASSES: usize = 11;
/// A file above this size is a shard: many samples, which are read in sequence.
pub const SHARD_BYTES: u64 = 16 << 20;
/// Shards are shuffled in runs of about this length.
const RUN_BYTES: u64 = 64 << 20;

pub struct Entry {
    pub path: PathBuf,
    pub bytes: u64,
}

/// Depth first, by name. Links to files count as files, and hidden names are left out, as loaders leave them.
pub fn list(top: &Path) -> Result<(Vec<Entry>, Survey), Error> {
    let (began, mut files, mut skipped) = (Instant::now(), Vec::new(), 0);
    let found = fs::metadata(top).map_err(on(top))?;
    let mut folders = Vec::from_iter(found.is_dir().then(|| top.to_path_buf()));
    files.extend(found.is_file().then(|| Entry { path: top.into(), bytes: found.len() }));
    let is_enough = |files: &[Entry]| {
        files.len() >= MAX_FILES || !files.is_empty() && began.elapsed() > MAX_TIME
    };
    let mut is_whole = true;
    while is_whole && let Some(folder) = folders.pop() {
        let entries = match fs::read_dir(&folder) {
            Err(cause) if folder == top => return Err(on(top)(cause)),
            entries => entries.inspect_err(|_| skipped += 1).into_iter().flatten(),
        };
        let (first_file, first_folder) = (files.len(), folders.len());
        for entry in entries
            .flatten()
            .filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."))
        {
            if is_enough(&files) {
                is_whole = false;
                break;
            }
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                folders.push(entry.path());
                continue;
            }
            let found = fs::metadata(entry.path()).inspect_err(|_| skipped += 1).ok();
            files.extend(
                found
                    .filter(fs::Metadata::is_file)
                    .map(|it| Entry { path: entry.path(), bytes: it.len() }),
            );
        }
        files[first_file..].sort_by(|one, other| one.path.cmp(&other.path));
        folders[first_folder..].sort_by(|one, other| other.cmp(one));
    }
    files.retain(|file| file.bytes > 0);
    let mut lengths: Vec<u64> = files.iter().map(|file| file.bytes).collect();
    lengths.sort_unstable();
    let none = || {
        Error::Refused(format!(
            "{} has no file with anything in it; name a dataset's folder",
            top.display()
        ))
    };
    let (median_bytes, mut sizes) =
        (*lengths.get(lengths.len() / 2).ok_or_else(none)?, vec![0; SIZE_CLASSES]);
    for bytes in &lengths {
        sizes[((bytes >> 10).checked_ilog(4).unwrap_or(0) as usize).min(SIZE_CLASSES - 1)] += 1;
    }
    let bytes = lengths.iter().fold(0, |sum: u64, bytes| sum.saturating_add(*bytes));
    Ok((
        files,
        Survey { files: lengths.len() as u64, bytes, median_bytes, sizes, is_whole, skipped },
    ))
}

/// The `part`th epoch's worth of samples, going round if there are too few. They are neighbours, as the
/// files of a whole epoch are, so that storage which fetches neighbours together is not misjudged.
pub fn choose(files: &[Entry], job: &Job, part: u32) -> Vec<Run> {
    let sample_bytes =
        |file: &Entry| if file.bytes > SHARD_BYTES { job.sample_bytes } else { file.bytes };
    let samples = |file: &Entry| file.bytes.div_ceil(sample_bytes(file));
    let all = files.iter().fold(0, |sum: u64, file| sum.saturating_add(samples(file)));
    let mut wanted = all.min(u64::from(job.steps) * u64::from(job.batch));
    let (mut skipped, mut runs) = (wanted.saturating_mul(part.into()) % all, Vec::new());
    for (file, entry) in files.iter().enumerate().cycle() {
        let mut first = skipped.min(samples(entry));
        skipped -= first;
        while first < samples(entry) {
            let count =
                (RUN_BYTES / sample_bytes(entry)).clamp(1, samples(entry) - first).min(wanted);
            runs.push(Run { file, first, samples: count, sample_bytes: sample_bytes(entry) });
            (first, wanted) = (first + count, wanted - count);
            if wanted == 0 {
                return runs;
            }
        }
    }
    runs
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_host_takes_the_next_samples_of_small_files_and_shards_alike() {
        let files = [10, 100 << 20, 20].map(|bytes| Entry { path: PathBuf::new(), bytes });
        let job = Job { steps: 10, batch: 7, sample_bytes: 1 << 20, ..Job::default() };
        let part = |job, part| {
            Vec::from_iter(
                choose(&files, &job, part).iter().map(|it| (it.file, it.first, it.samples)),
            )
        };
        assert_eq!(part(job, 0), [(0, 0, 1), (1, 0, 64), (1, 64, 5)]);
        assert_eq!(part(job, 1), [(1, 69, 31), (2, 0, 1), (0, 0, 1), (1, 0, 37)]);
        assert_eq!(
            part(Job { steps: 99, ..job }, 5),
            [(0, 0, 1), (1, 0, 64), (1, 64, 36), (2, 0, 1)]
        );
    }
}
