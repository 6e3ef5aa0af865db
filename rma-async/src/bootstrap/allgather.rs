//! Bootstrap through an allgather that the program already has.

use std::sync::Arc;

use rma_core::Rank;
use rma_core::error::{Error, Result, invalid};
use rma_core::lane::MOST_RANKS;

use super::records::failure_of;
use super::{Bootstrap, Store, failure};

/// Each rank gives this many bytes to each call: a status, a length, and a record or an error's text.
const BLOCK: usize = 256;
const GOES_ON: u8 = b'+';
const GIVES_UP: u8 = b'!';

type Call<'a> = dyn FnMut(&[u8], &mut [u8]) -> std::result::Result<(), Box<dyn std::error::Error + Send + Sync>>
    + 'a;

pub(crate) struct Allgather<'a> {
    rank: Rank,
    size: Rank,
    call: &'a mut Call<'a>,
    latest: Arc<Vec<Vec<u8>>>,
}

impl<'a> Allgather<'a> {
    pub(crate) fn new(rank: usize, size: usize, call: &'a mut Call<'a>) -> Result<Self> {
        if rank >= size || size > MOST_RANKS as usize {
            return Err(invalid(format!(
                "there is no rank {rank} of {size}: a rank is below the size, which is at most {MOST_RANKS}"
            )));
        }
        Ok(Self { rank: rank as Rank, size: size as Rank, call, latest: Arc::default() })
    }

    fn gather(&mut self, status: u8, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        let len = bytes.len().min(BLOCK - 2);
        let mut ours = [&[status, len as u8], &bytes[..len]].concat();
        ours.resize(BLOCK, 0);
        let mut all = vec![0; BLOCK * self.size as usize];
        (self.call)(&ours, &mut all)
            .map_err(|why| failure(format!("the allgather failed: {why}")))?;
        let values = all.chunks(BLOCK).enumerate().map(|(rank, block)| {
            let value = block[2..]
                .get(..block[1].into())
                .filter(|_| rank != self.rank as usize || block == ours);
            match (block[0], value) {
                (GOES_ON, Some(value)) => Ok(value.to_vec()),
                (GIVES_UP, Some(why)) => Err(failure_of(rank, why)),
                _ => Err(failure(format!(
                    "the allgather did not put the bytes of rank {rank} in that rank's place"
                ))),
            }
        });
        values.collect()
    }
}

impl Bootstrap for Allgather<'_> {
    fn rank(&self) -> Rank {
        self.rank
    }

    fn size(&self) -> Rank {
        self.size
    }

    fn exchange(&mut self, _key: &'static str, value: &[u8]) -> Result<()> {
        self.gather(GOES_ON, value).map(|values| self.latest = Arc::new(values))
    }

    fn give_up(&mut self, _keys: &[&'static str], error: &Error) {
        // It fails, with our own error.
        let _ = self.gather(GIVES_UP, error.to_string().as_bytes());
    }

    fn store(&self) -> Arc<dyn Store> {
        self.latest.clone()
    }
}
