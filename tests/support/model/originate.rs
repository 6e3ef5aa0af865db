//! The part of the party that starts a step.

use rma_async::{Layout, Reduction, Result};

use super::{Action, MESSAGE, NOTICE, Player, Step, TOKEN, Target};
use crate::data::{assert_pattern, is_zero, pattern, poll_times};

/// Polls `future` so many times and drops it, and gives its result if it had one.
pub(super) async fn cut_short<T, E: Into<rma_async::Error>>(
    future: impl Future<Output = Result<T, E>>,
    polls: usize,
) -> Result<Option<T>> {
    poll_times(&mut std::pin::pin!(future), polls).await.transpose().map_err(Into::into)
}

impl Target {
    /// Checks what an add has fetched. Those that were dropped may come later than it.
    fn saw(&mut self, fetched: Option<u64>) {
        if let Some(fetched) = fetched {
            assert!(
                fetched >= self.count,
                "the counter went back from {} to {fetched}",
                self.count
            );
            self.count = fetched + 1;
        }
    }

    /// Writes the first half of the range and reads the second, in pieces.
    async fn batch(&mut self, &Step { offset, len, polls, .. }: &Step, data: &[u8]) -> Result<()> {
        let (mut batch, middle) = (self.peer.batch(), offset + len / 2);
        for (index, piece) in data[..len / 2].chunks(1 + len / 13).enumerate() {
            batch.put(&self.share, offset + index * (1 + len / 13), piece)?;
        }
        let (read, added) =
            (batch.get(&self.share, middle, len / 2)?, batch.fetch_add(&self.counter, 0, 1)?);
        self.model[offset..middle].copy_from_slice(&data[..len / 2]);
        let finish = batch.finish();
        let replies =
            if polls == 3 { Some(finish.await?) } else { cut_short(finish, polls).await? };
        if let Some(replies) = replies {
            let mut seen = vec![0; len / 2];
            replies.read(read, &mut seen)?;
            assert!(seen == self.model[middle..][..len / 2]);
            self.saw(Some(replies.value(added)?));
        }
        self.peer.flush().await
    }

    async fn write_pipe(&mut self, data: &[u8], polls: usize) -> Result<()> {
        if self.writer.is_none() {
            let early = cut_short(self.peer.pipe_writer("pipe"), polls).await?;
            self.writer = Some(if let Some(early) = early {
                early
            } else {
                self.peer.pipe_writer("pipe").await?
            });
        }
        let writer = self.writer.as_mut().unwrap();
        if cut_short(writer.send(data), polls).await?.is_none() {
            let mut room = writer.reserve(data.len()).await?;
            room.copy_from_slice(data);
            room.commit()?;
        }
        Ok(())
    }
}

impl Player {
    pub(super) async fn originate(&mut self, step: &Step, salt: usize) -> Result<()> {
        let (endpoint, &Step { offset, len, polls, to, .. }) = (self.endpoint.clone(), step);
        let (data, target) = (endpoint.buf_from(&pattern(len, salt))?, self.target(to));
        let Target { peer, share, model, counter, .. } = target;
        match step.action {
            Action::Put => {
                model[offset..][..len].copy_from_slice(&data);
                cut_short(share.put_notify(offset, data, NOTICE), polls).await?;
                peer.flush().await?;
            }
            Action::StridedPut => {
                let (block, stride) = (1 + salt % 7, 2 + salt % 11 + salt % 7);
                let layout = Layout::strided(block, &[(len / stride, stride)])?;
                let places = model[offset..][..len].chunks_exact_mut(stride);
                places
                    .zip(data.chunks(block))
                    .for_each(|(to, from)| to[..block].copy_from_slice(from));
                cut_short(
                    share.select(&layout).put(offset, data.freeze().slice(..layout.len())?),
                    polls,
                )
                .await?;
                peer.flush().await?;
            }
            Action::Get => {
                cut_short(share.get_vec(offset, len), polls).await?;
                assert!(*share.get(offset, data).await? == model[offset..][..len]);
            }
            Action::Add => {
                let fetched = cut_short(counter.fetch_add(0, 1), polls * 20).await?;
                target.saw(fetched);
            }
            Action::Accumulate => {
                _ = cut_short(counter.accumulate_slice(0, &[1], Reduction::SUM), polls).await?
            }
            Action::Batch => target.batch(step, &data).await?,
            Action::Send => _ = cut_short(peer.send(MESSAGE, data), polls).await?,
            Action::Deliver => {
                cut_short(peer.alloc::<u8>(len * 9), polls).await?;
                let block = peer.alloc(len).await?;
                assert!(is_zero(&block.get_vec(0, len).await?));
                drop(block.put(0, data));
                cut_short(block.deliver(MESSAGE), polls).await?;
            }
            Action::Revoke => {
                let region = endpoint.expose(data)?;
                peer.send_value(TOKEN, region.grant(peer)?).await?;
                // This only lets time pass, in which the peer may have played to its end.
                _ = cut_short(peer.notified(TOKEN), polls * 10).await;
                let mut back = region.revoke().await?;
                assert_pattern(&back, len, salt);
                back.fill(0);
            }
            Action::Pipe => target.write_pipe(&data, polls).await?,
            Action::Lock | Action::SharedLock => self.lock(step).await?,
            _ => {}
        }
        Ok(())
    }

    async fn lock(&mut self, &Step { action, to, polls, len, .. }: &Step) -> Result<()> {
        let (window, is_exclusive) =
            (self.window.as_ref().unwrap(), matches!(action, Action::Lock));
        cut_short(window.lock(to), polls).await?;
        let lock = if is_exclusive { window.lock(to) } else { window.lock_shared(to) }.await?;
        let words = lock.get_vec(0, 2).await?;
        assert_eq!(words[0], words[1], "another holder is half way");
        if is_exclusive {
            // The unlock may ride on the puts that it finds waiting, whatever came before them.
            match len % 3 {
                0 => lock.put_value(0, words[0] + 1).await?,
                1 => assert_eq!(lock.fetch_add(0, 1).await?, words[0]),
                _ => drop(lock.put_value(0, words[0] + 1)),
            }
            drop(lock.put_value(1, words[0] + 1));
        }
        cut_short(lock.unlock(), polls).await.map(drop)
    }
}
