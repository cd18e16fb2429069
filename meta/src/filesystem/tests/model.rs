//! Random batches, against a model that keeps paths and single bytes and counts nothing.

use std::collections::{BTreeMap, BTreeSet};

use super::*;

const SEEDS: u64 = 30;
const BATCHES: usize = 150;
const NAMES: [&str; 3] = ["a", "b", "c"];
const MAX_OFFSET: u32 = 200;

type Path = Vec<&'static str>;
/// For each byte: the stripe that holds it, and where. `None` is a hole.
type Bytes = Vec<Option<(u64, u32)>>;

#[derive(Debug, PartialEq)]
pub struct Node {
    pub id: u64,
    /// `None` for a directory.
    pub bytes: Option<Bytes>,
}

pub struct Model(pub BTreeMap<Path, Node>);

impl Model {
    /// The tree that the rig has now.
    pub fn read(rig: &Rig) -> Self {
        Self::read_from(rig, InodeId::ROOT)
    }

    /// The same, or a snapshot's.
    pub fn read_from(rig: &Rig, root: InodeId) -> Self {
        let (mut all, mut left) = (BTreeMap::new(), vec![(Path::new(), root.0)]);
        while let Some((path, id)) = left.pop() {
            let is_directory = rig.stat(id).unwrap().is_directory();
            for name in if is_directory { rig.names(id) } else { Vec::new() } {
                let child = rig.lookup(id, &name).unwrap();
                left.push(([&path, &[&*name.leak()][..]].concat(), child));
            }
            let bytes = (!is_directory).then(|| bytes_of(rig, id));
            all.insert(path, Node { id: InodeId(id).live().0, bytes });
        }
        Self(all)
    }

    fn beneath<'a>(&'a self, path: &'a Path) -> impl Iterator<Item = (&'a Path, &'a Node)> {
        self.0.iter().filter(move |(other, _)| other.len() > path.len() && other.starts_with(path))
    }

    fn create(&mut self, path: Path, node: Node) -> Answered<()> {
        if self.0.contains_key(&path) {
            return Err(Code::Exists);
        }
        self.0.insert(path, node);
        Ok(())
    }

    fn remove(&mut self, path: &Path, as_directory: bool) -> Answered<()> {
        match (self.0.get(path).ok_or(Code::NotFound)?.bytes.is_none(), as_directory) {
            (true, false) => Err(Code::IsDirectory),
            (false, true) => Err(Code::NotDirectory),
            _ if self.beneath(path).next().is_some() => Err(Code::NotEmpty),
            _ => self.0.remove(path).map(drop).ok_or(Code::NotFound),
        }
    }

    fn rename(&mut self, from: &Path, to: &Path) -> Answered<()> {
        let is_directory = self.0.get(from).ok_or(Code::NotFound)?.bytes.is_none();
        if to.starts_with(from) {
            return if to == from { Ok(()) } else { Err(Code::Invalid) };
        }
        if self.0.contains_key(to) {
            self.remove(to, is_directory)?;
        }
        let moved: Vec<_> = self.0.extract_if(.., |path, _| path.starts_with(from)).collect();
        for (path, node) in moved {
            self.0.insert([to, &path[from.len()..]].concat(), node);
        }
        Ok(())
    }

    /// A name, taken or not, in some directory: its path, that directory's inode, and the name.
    fn pick_name(&self, rng: &mut fastrand::Rng) -> (Path, u64, &'static str) {
        let directories: Vec<_> = self.0.iter().filter(|(_, node)| node.bytes.is_none()).collect();
        let ((path, node), name) = (rng.choice(directories).unwrap(), rng.choice(NAMES).unwrap());
        ([path, &[name][..]].concat(), node.id, name)
    }

    fn pick_file(&mut self, rng: &mut fastrand::Rng) -> Option<(u64, &mut Bytes)> {
        let files = self.0.values_mut().filter_map(|node| Some((node.id, node.bytes.as_mut()?)));
        rng.choice(files.collect::<Vec<_>>())
    }

    /// Draws an operation and applies it here. Returns it, and how it must end.
    pub fn draw(&mut self, rig: &mut Rig, rng: &mut fastrand::Rng) -> (Kind, Answered<()>) {
        let ((path, parent, name), is_directory) = (self.pick_name(rng), rng.u8(..3) == 0);
        match (rng.u8(..12), self.pick_file(rng)) {
            (0..3, Some((file, bytes))) => (draw_commit(rig, rng, file, bytes), Ok(())),
            (3, Some((inode, bytes))) => {
                bytes.resize(rng.u32(..MAX_OFFSET) as usize, None);
                let size = Some(bytes.len() as u64);
                (Kind::SetAttributes(SetAttributes { inode, size, ..Default::default() }), Ok(()))
            }
            (4..6, _) => (remove(parent, name, is_directory), self.remove(&path, is_directory)),
            (6..9, _) => {
                let (to, new_parent, new_name) = self.pick_name(rng);
                let kind = Kind::Rename(rename((parent, name), (new_parent, new_name)));
                (kind, self.rename(&path, &to))
            }
            _ => {
                let kind = if is_directory { mode::DIRECTORY } else { mode::FILE };
                let create = rig.creation(parent, name, kind | 0o755);
                let node = Node { id: create.inode, bytes: (!is_directory).then(Vec::new) };
                (Kind::Create(create), self.create(path, node))
            }
        }
    }

    fn compare(&self, rig: &Rig) {
        for (path, node) in &self.0 {
            let Some(bytes) = &node.bytes else {
                self.compare_directory(rig, path, node.id);
                continue;
            };
            assert_eq!(bytes_of(rig, node.id), *bytes, "{path:?}");
        }
    }

    fn compare_directory(&self, rig: &Rig, path: &Path, id: u64) {
        let mut taken = 0;
        for name in NAMES {
            let child = self.0.get(&[path, &[name][..]].concat()).map(|child| child.id);
            assert_eq!(rig.lookup(id, name), child.ok_or(Code::NotFound), "{path:?} {name}");
            taken += usize::from(child.is_some());
        }
        assert_eq!(rig.names(id).len(), taken, "{path:?}");
        let stored = self.beneath(path).flat_map(|(_, node)| &node.bytes).flatten().flatten();
        let usage = (stored.count() as u64, self.beneath(path).count() as u64);
        assert_eq!(rig.tree_usage(id), usage, "{path:?}");
    }
}

fn bytes_of(rig: &Rig, file: u64) -> Bytes {
    let mut found: Bytes = vec![None; rig.stat(file).unwrap().size.try_into().unwrap()];
    for Extent { offset, length, stripe, stripe_offset } in rig.extents(file) {
        lay(&mut found, offset.try_into().unwrap(), stripe, stripe_offset, length);
    }
    found
}

fn lay(bytes: &mut Bytes, offset: usize, stripe: u64, stripe_offset: u32, length: u32) {
    bytes.resize(bytes.len().max(offset + length as usize), None);
    for (byte, at) in bytes[offset..].iter_mut().zip(stripe_offset..stripe_offset + length) {
        *byte = Some((stripe, at));
    }
}

fn draw_commit(rig: &mut Rig, rng: &mut fastrand::Rng, file: u64, bytes: &mut Bytes) -> Kind {
    let (count, longest) = if rng.bool() { (rng.u8(1..20), 4) } else { (1, MAX_OFFSET) };
    let range = |_| ((rng.u8(..5) > 0).then(|| rng.u32(..MAX_OFFSET).into()), rng.u32(1..longest));
    let commit = rig.commit(file, &(0..count).map(range).collect::<Vec<_>>());
    for write in &commit.files[0].writes {
        let offset = write.offset.map_or(bytes.len(), |offset| offset.try_into().unwrap());
        lay(bytes, offset, rig.last_stripe, write.stripe_offset, write.length);
    }
    Kind::Commit(commit)
}

/// Frees all that can be freed. The stripes that are left must be those that the model uses.
pub fn collect(rig: &mut Rig, model: &Model) {
    collect_for(rig, [model]);
}

/// The same for several trees.
pub fn collect_for<'a>(rig: &mut Rig, models: impl IntoIterator<Item = &'a Model>) {
    rig.claim(rig.session.id, &[]);
    while rig.garbage() != Garbage::default() {
        rig.apply(Change::Upkeep(Upkeep {
            reap: true,
            forget: rig.dead_stripes(),
            ..Upkeep::default()
        }));
    }
    let nodes = models.into_iter().flat_map(|model| model.0.values());
    let stored = nodes.flat_map(|node| &node.bytes).flatten().flatten();
    let used: BTreeSet<u64> = stored.map(|(stripe, _)| *stripe).collect();
    let live = rig.rows.list(&keys::stripes().all(), usize::MAX).unwrap();
    assert_eq!(live.iter().map(|stripe| stripe.id).collect::<BTreeSet<_>>(), used);
}

#[test]
fn random_batches_agree_with_the_model() {
    let mut endings = BTreeSet::new();
    for seed in 0..SEEDS {
        // A failed test shows its output, and so the seed.
        println!("seed {seed}");
        let (mut rig, mut rng) = (Rig::new(), fastrand::Rng::with_seed(seed));
        let mut model = Model(BTreeMap::from([(Path::new(), Node { id: ROOT, bytes: None })]));
        for _ in 0..BATCHES {
            let (kinds, expected): (Vec<_>, Vec<_>) =
                (0..rng.u8(1..6)).map(|_| model.draw(&mut rig, &mut rng)).unzip();
            let batch = rig.batch(kinds);
            for _ in 0..rng.u8(1..3) {
                let outcomes = rig.submit(&batch).unwrap().into_iter();
                let found: Vec<_> = outcomes.map(|outcome| outcome.map(drop)).collect();
                assert_eq!(found, expected, "{batch:?}");
            }
            endings.extend(expected);
            if rng.u8(..10) == 0 {
                collect(&mut rig, &model);
            }
            model.compare(&rig);
        }
    }
    assert_eq!(endings.len(), 7, "success and six refusals must all occur: {endings:?}");
}
