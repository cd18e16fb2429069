//! What the earlier tries of one read have got. A read of many pieces over a lossy link would
//! never end if all of them had to arrive in one try.

use std::collections::BTreeMap;

use futures::StreamExt;
use futures::stream::FuturesUnordered;

use super::map::Piece;
use crate::error::Result;
use crate::lock::Mutex;
use crate::stripe::Span;

const PARALLEL_PIECES: usize = 32;

pub struct Arrivals<T>(Mutex<Tries<T>>);

struct Tries<T> {
    /// By file offset. Stripes never change, so these hold for as long as the map has their spans.
    arrived: BTreeMap<u64, (Span, T)>,
    /// The fewest pieces that a try has left missing.
    fewest_missing: usize,
}

impl<T> Arrivals<T> {
    pub fn new() -> Self {
        Self(Mutex::new(Tries { arrived: BTreeMap::new(), fewest_missing: usize::MAX }))
    }

    pub fn fewest_missing(&self) -> usize {
        self.0.lock().fewest_missing
    }

    /// Gets those of `pieces` that have not arrived, and returns all in order. After a failure it
    /// starts no more, but waits for those under way: they may have been lent the caller's memory.
    pub async fn gather<F>(&self, pieces: Vec<Piece>, get: impl Fn(Piece) -> F) -> Result<Vec<T>>
    where
        F: Future<Output = Result<T>>,
    {
        let mut earlier = std::mem::take(&mut self.0.lock().arrived);
        let mut slots: Vec<(u64, Span, Option<T>)> = pieces
            .iter()
            .map(|&Piece { file_offset, span, .. }| {
                let kept = earlier.remove(&file_offset).filter(|(then, _)| *then == span);
                (file_offset, span, kept.map(|(_, value)| value))
            })
            .collect();
        let (mut rest, mut running) = (pieces.into_iter().enumerate(), FuturesUnordered::new());
        let mut outcome = Ok(());
        loop {
            while outcome.is_ok()
                && running.len() < PARALLEL_PIECES
                && let Some((at, piece)) = rest.find(|(at, _)| slots[*at].2.is_none())
            {
                let getting = get(piece);
                running.push(async move { (at, getting.await) });
            }
            match running.next().await {
                Some((at, Ok(value))) => slots[at].2 = Some(value),
                Some((_, Err(error))) => outcome = outcome.and(Err(error)),
                None => break,
            }
        }
        let wanted = slots.len();
        let got = slots.into_iter().filter_map(|(at, span, value)| Some((at, (span, value?))));
        if let Err(error) = outcome {
            let tries = &mut *self.0.lock();
            tries.arrived = got.collect();
            tries.fewest_missing = tries.fewest_missing.min(wanted - tries.arrived.len());
            return Err(error);
        }
        Ok(got.map(|(_, (_, value))| value).collect())
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;
    use std::future::ready;

    use futures::executor::block_on;
    use sluicefs_proto::id::StripeId;

    use super::*;
    use crate::error::Error;

    #[test]
    fn a_piece_is_got_again_only_if_it_failed_or_the_map_has_replaced_it() {
        let (arrivals, asked) = (Arrivals::new(), RefCell::new(Vec::new()));
        let read = |stripes: [u64; 3], failing: u64| {
            let pieces = (0..).zip(stripes).map(|(file_offset, stripe)| {
                let span = Span { stripe: StripeId(stripe), ..Span::default() };
                Piece { file_offset, span, block: span, is_dense: false }
            });
            block_on(arrivals.gather(pieces.collect(), |Piece { span, .. }| {
                let StripeId(stripe) = span.stripe;
                asked.borrow_mut().push(stripe);
                ready(if stripe == failing { Err(Error::Cancelled) } else { Ok(stripe) })
            }))
        };
        assert_eq!(read([1, 2, 3], 2), Err(Error::Cancelled));
        assert_eq!(arrivals.fewest_missing(), 1);
        assert_eq!(read([1, 2, 4], 0), Ok(vec![1, 2, 4]));
        assert_eq!(*asked.borrow(), [1, 2, 3, 2, 4]);
    }
}
