//! Steps in which the origin may panic, drop a guard, leave a batch open, or drop an operation that fails.
//!
//! Their oracle is the promise that success is never a guess: the data is whole if every call was `Ok`,
//! and a call fails only for a mishap of its own step.

use rma_async::window::{Locks, Pscw, Window};
use rma_async::{Error, ErrorKind, Peer, Reduction, Remote, Result, World};

use super::program::Mishap;
use super::{Action, Cast, DONE, GIFT, Player, Step};
use crate::data::{assert_pattern, drop_in_a_panic, pattern};

impl Step {
    /// Never zero, so that each half has a byte.
    fn size(&self) -> usize {
        2 + self.len % 30_000
    }

    /// Starts the puts of the data, and drops their futures. Returns true if the guard is to be ended in good order.
    fn put_halves(&self, remote: &Remote<u8>, salt: usize) -> bool {
        let (data, half) = (pattern(self.size(), salt), self.size() / 2);
        drop(remote.put_slice(0, &data[..half]));
        match self.mishap {
            Mishap::None => drop(remote.put_slice(half, &data[half..])),
            Mishap::Failure => drop(remote.put_slice(half + 1, &data[half..])),
            Mishap::Return | Mishap::Panic => return false,
        }
        true
    }

    fn abandon<T>(&self, guard: T) {
        if self.mishap == Mishap::Panic { drop_in_a_panic(guard) } else { drop(guard) }
    }

    /// Checks the origin's call that ends the step.
    fn check_end(&self, result: Result<(), impl Into<Error>>) -> Result<()> {
        match (result.map_err(Into::into), self.mishap) {
            (Ok(()), Mishap::Failure) => panic!("{self:?} has hidden its failure"),
            (Err(error), Mishap::Failure) if error.kind() == ErrorKind::OutOfBounds => Ok(()),
            (result, _) => result,
        }
    }

    /// Checks what the target has been given. A mishap shows there as an error of `kind`.
    fn check_data(&self, result: Result<Vec<u8>>, kind: ErrorKind, salt: usize) -> Result<()> {
        match result {
            Err(error) if error.kind() == kind && self.mishap != Mishap::None => Ok(()),
            result => result.map(|data| assert_pattern(&data, self.size(), salt)),
        }
    }

    async fn upload(&self, to: Option<Peer>, from: Option<Peer>, salt: usize) -> Result<()> {
        let name = salt.to_string();
        let reader = from.map(|from| from.pipe_reader::<u8>(&name, 5000)).transpose()?;
        let write = async {
            let Some(to) = to else { return Ok(()) };
            let (mut writer, data) =
                (to.pipe_writer::<u8>(&name).await?, pattern(self.size(), salt));
            writer.send(&data[..data.len() / 2]).await?;
            if self.mishap != Mishap::None {
                self.abandon(writer);
                return Ok(());
            }
            writer.send(&data[data.len() / 2..]).await?;
            writer.close().await
        };
        let read = async {
            let Some(mut reader) = reader else { return Ok(()) };
            let all = async {
                let mut data = Vec::new();
                while let Some(message) = reader.recv().await? {
                    data.extend_from_slice(&message);
                }
                Ok(data)
            };
            self.check_data(all.await, ErrorKind::BrokenPipe, salt)
        };
        futures::try_join!(write, read).map(drop)
    }

    async fn gift(&self, to: Option<Peer>, from: Option<Peer>, salt: usize) -> Result<()> {
        if let Some(to) = to {
            let block = to.alloc::<u8>(self.size()).await?;
            match self.put_halves(&block, salt) {
                true => self.check_end(block.deliver(GIFT).await)?,
                false => self.abandon(block),
            }
        }
        let Some(from) = from.filter(|_| matches!(self.mishap, Mishap::None | Mishap::Failure))
        else {
            return Ok(());
        };
        self.check_data(
            from.recv::<u8>(GIFT).await.map(|it| it.to_vec()),
            ErrorKind::PeerFailed,
            salt,
        )
    }

    async fn access(&self, world: &World, salt: usize) -> Result<()> {
        let window = Window::<u8, Pscw>::allocate(world, self.size()).await?;
        let exposure = window.post((world.rank() == self.to).then_some(self.from)).await?;
        if world.rank() == self.from {
            let access = exposure.start([self.to]).await?;
            match self.put_halves(&access.target(self.to).await?, salt) {
                true => self.check_end(access.complete().await)?,
                false => self.abandon(access),
            }
        }
        if world.rank() == self.to {
            let data = exposure.wait().await.map(|window| window.to_vec());
            self.check_data(data.map_err(Into::into), ErrorKind::PeerFailed, salt)?;
        }
        Ok(())
    }

    /// An early return unlocks, as with a mutex, and a failure is the origin's to report. So only a panic shows at the target.
    async fn transaction(&self, world: &World, salt: usize) -> Result<()> {
        let window = Window::<u8, Locks>::allocate(world, self.size()).await?;
        if world.rank() == self.from {
            let lock = window.lock(self.to).await?;
            match self.put_halves(&lock, salt) {
                true => self.check_end(lock.unlock().await)?,
                false => self.abandon(lock),
            }
            world.peer(self.to)?.send_value(DONE, 0u8).await?;
        }
        if world.rank() == self.to {
            world.peer(self.from)?.recv_value::<u8>(DONE).await?;
            let data = window.lock_local().await.map(|ours| ours.to_vec());
            match self.mishap {
                Mishap::None | Mishap::Panic => self.check_data(data, ErrorKind::Poisoned, salt)?,
                Mishap::Return | Mishap::Failure => {
                    assert_pattern(&data?[..self.size() / 2], self.size() / 2, salt)
                }
            }
        }
        Ok(())
    }
}

impl Player {
    /// Plays this party's part, if `step` is of such a kind.
    pub(super) async fn play_mishap(&mut self, step: &Step, salt: usize) -> Result<()> {
        let to = self.peer(step.to).filter(|_| step.from == self.rank);
        let from = self.peer(step.from).filter(|_| step.to == self.rank);
        match (step.action, &self.cast) {
            (Action::OpenBatch, _) if to.is_some() => self.leave_batch_open(step, salt).await,
            (Action::Upload, _) => step.upload(to, from, salt).await,
            (Action::Gift, _) => step.gift(to, from, salt).await,
            (Action::Access, Cast::World(world)) => step.access(world, salt).await,
            (Action::Transaction, Cast::World(world)) => step.transaction(world, salt).await,
            _ => Ok(()),
        }
    }

    /// A flush must send the put. The addition is left for a later flush, a barrier or the close.
    async fn leave_batch_open(&mut self, step: &Step, salt: usize) -> Result<()> {
        let (target, data) = (self.target(step.to), pattern(step.len, salt));
        target.batch.put(&target.share, step.offset, &data)?;
        target.model[step.offset..][..step.len].copy_from_slice(&data);
        if step.mishap == Mishap::Failure {
            drop(target.counter.fetch_add(1, 1));
        }
        step.check_end(target.peer.flush().await)?;
        assert!(
            target.share.get_vec(step.offset, step.len).await? == data,
            "the flush has passed over a batch"
        );
        target.batch.accumulate(&target.counter, 0, &[1], Reduction::SUM)
    }
}
