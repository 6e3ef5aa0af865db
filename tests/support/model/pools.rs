//! Steps that move sets of pages, which are revoked, cancelled or dropped half way.
//!
//! Their oracle zeroes each set that comes back, and patterns have no zeros. So a late read sees a zero, and a
//! late write leaves something else in a free page. At the end every page must be free or quarantined.

use rma_async::{Endpoint, Error, ErrorKind, Failed, Pages, Peer, Pool, Result};

use super::originate::cut_short;
use super::program::Mishap;
use super::{Action, Player, Step};
use crate::data::{Random, assert_pattern, fill_pages, pattern, poll_times, read_pages};

const PAGES: usize = 256;
const MOST_PER_SET: usize = 40;
/// Each step has two tags of its own, from here on.
const FIRST_TAG: u64 = 100;

pub(super) struct Pager {
    endpoint: Endpoint,
    pool: Pool<u8>,
    /// False for a page that was last seen in a set that the library has dropped.
    is_zeroed: [bool; PAGES],
}

impl Pager {
    pub(super) fn new(endpoint: &Endpoint, page_len: usize) -> Result<Self> {
        let pool = endpoint.pool(vec![0; PAGES * page_len], page_len)?;
        Ok(Self { endpoint: endpoint.clone(), pool, is_zeroed: [true; PAGES] })
    }

    fn check(&mut self, pages: &Pages<u8>) {
        for (&number, page) in pages.numbers().iter().zip(pages.iter()) {
            let is_zeroed = std::mem::take(&mut self.is_zeroed[number]);
            assert!(!is_zeroed || crate::data::is_zero(page), "a late write has hit page {number}");
        }
    }

    /// Takes the pages of `step` at random, and fills them with pattern `salt`.
    async fn take(&mut self, step: &Step, salt: usize) -> Result<Pages<u8>> {
        let (mut pages, mut random) = (self.pool.take([])?, Random(salt as u64));
        while pages.len() < step.len % MOST_PER_SET {
            match self.pool.take([random.below(PAGES)]) {
                Ok(page) => pages.join(page).unwrap(),
                Err(_) if self.pool.free() == 0 => self.let_pages_return().await,
                Err(_) => {}
            }
        }
        self.check(&pages);
        fill_pages(&mut pages, salt);
        Ok(pages)
    }

    async fn let_pages_return(&self) {
        self.endpoint.progress();
        tokio::task::yield_now().await;
    }

    /// Frees the pages, and returns what they held.
    fn give_back(&mut self, mut pages: Pages<u8>) -> Vec<u8> {
        let data = read_pages(pages.iter());
        pages.iter_mut().for_each(|page| page.fill(0));
        pages.numbers().iter().for_each(|&number| self.is_zeroed[number] = true);
        data
    }

    /// Whether an operation has succeeded, and what its pages held. It may fail only with one of `kinds`.
    fn settle(
        &mut self,
        result: Result<Pages<u8>, Failed<Pages<u8>>>,
        kinds: &[ErrorKind],
    ) -> Result<(bool, Vec<u8>)> {
        match result {
            Ok(pages) => Ok((true, self.give_back(pages))),
            Err(failed) if kinds.contains(&failed.error().kind()) => {
                Ok((false, self.give_back(failed.into_buffer().expect("the pages come back"))))
            }
            Err(failed) => Err(Error::from(failed)),
        }
    }

    /// Call this after the close.
    pub(super) async fn audit(&mut self, has_failed: bool) {
        while self.pool.free() + self.pool.quarantined() < PAGES {
            self.let_pages_return().await;
        }
        assert!(has_failed || self.pool.quarantined() == 0, "{:?}", self.pool);
        self.check(&self.pool.try_alloc(self.pool.free()).unwrap());
    }

    async fn lend(&mut self, step: &Step, peer: &Peer, salt: usize) -> Result<()> {
        let region = peer.endpoint().expose(self.take(step, salt).await?)?;
        peer.send_value(tag(salt, 0), region.grant(peer)?).await?;
        // This only lets time pass, in which the peer may have played to its end.
        _ = cut_short(peer.notified(tag(salt, 0)), step.offset % 60).await;
        if step.mishap == Mishap::Panic {
            return Ok(());
        }
        let data = self.give_back(region.revoke().await?);
        if step.from != step.to && peer.recv_value::<u8>(tag(salt, 1)).await? == 1 {
            assert_pattern(&data, data.len(), salt + 1);
        }
        Ok(())
    }

    async fn borrow(&mut self, step: &Step, peer: &Peer, salt: usize) -> Result<()> {
        let (token, is_put) = (peer.recv_value(tag(salt, 0)).await?, step.offset.is_multiple_of(2));
        let mut has_put = false;
        match peer.attach(token).await {
            Err(error) if error.kind() == ErrorKind::Revoked => {}
            remote => {
                let (remote, pages) = (remote?, self.take(step, salt + 1).await?);
                let mut transfer = if is_put { remote.put(0, pages) } else { remote.get(0, pages) };
                let result = match poll_times(&mut transfer, step.polls).await {
                    Some(result) => result,
                    None if step.mishap == Mishap::Failure => transfer.cancel().await,
                    // Nobody waits for the outcome. Later steps check the pages, and the close checks that no error is left.
                    None if step.mishap == Mishap::Panic => {
                        drop(transfer.cancel_on_drop());
                        return Ok(());
                    }
                    None => transfer.await,
                };
                let (is_ok, data) =
                    self.settle(result, &[ErrorKind::Revoked, ErrorKind::Cancelled])?;
                assert!(!data.contains(&0), "a late read has seen a free page");
                if is_ok || is_put {
                    assert_pattern(&data, data.len(), salt + usize::from(is_put));
                }
                has_put = is_ok && is_put;
            }
        }
        if step.from != step.to && step.mishap != Mishap::Panic {
            peer.send_value(tag(salt, 1), u8::from(has_put)).await?;
        }
        Ok(())
    }

    async fn send(&mut self, step: &Step, peer: &Peer, salt: usize) -> Result<()> {
        let mut send = peer.send(tag(salt, 0), self.take(step, salt).await?);
        let result = match poll_times(&mut send, step.polls).await {
            None if step.mishap != Mishap::Failure => return Ok(()),
            None => send.cancel().await,
            Some(result) => result,
        };
        let (is_sent, data) = self.settle(result, &[ErrorKind::Cancelled])?;
        assert_pattern(&data, data.len(), salt);
        if step.mishap == Mishap::Failure {
            peer.send_value(tag(salt, 1), u8::from(is_sent)).await?;
        }
        Ok(())
    }

    /// A message arrives whole if its send has succeeded, and otherwise not at all.
    async fn receive(&mut self, step: &Step, peer: &Peer, salt: usize) -> Result<()> {
        let pages = self.take(step, salt + 1).await?;
        let (len, mut receive) =
            (pages.len() * pages.page_len(), peer.recv_into(tag(salt, 0), pages));
        let is_sent =
            step.mishap != Mishap::Failure || peer.recv_value::<u8>(tag(salt, 1)).await? == 1;
        let result = match poll_times(&mut receive, step.polls).await {
            Some(result) => result,
            None if !is_sent => receive.cancel().await,
            None if step.mishap == Mishap::None => receive.await,
            None => {
                drop(receive);
                assert!(*peer.recv::<u8>(tag(salt, 0)).await? == pattern(len, salt));
                return Ok(());
            }
        };
        // A sender that has cancelled may have played to its end.
        let kinds = if is_sent { &[][..] } else { &[ErrorKind::Cancelled, ErrorKind::Closed] };
        let (has_come, data) = self.settle(result.map(|it| it.into_buffer()), kinds)?;
        assert_eq!(has_come, is_sent);
        assert!(!has_come || data == pattern(len, salt));
        Ok(())
    }
}

fn tag(salt: usize, which: u64) -> u64 {
    FIRST_TAG + 2 * salt as u64 + which
}

impl Player {
    /// Plays this party's part, if `step` is of such a kind.
    pub(super) async fn play_pages(&mut self, step: &Step, salt: usize) -> Result<()> {
        let to = self.peer(step.to).filter(|_| step.from == self.rank);
        match (step.action, to) {
            (Action::LendPages, Some(to)) => self.pager.lend(step, &to, salt).await?,
            (Action::SendPages, Some(to)) => self.pager.send(step, &to, salt).await?,
            _ => {}
        }
        match (step.action, self.peer(step.from).filter(|_| step.to == self.rank)) {
            (Action::LendPages, Some(from)) => self.pager.borrow(step, &from, salt).await,
            (Action::SendPages, Some(from)) => self.pager.receive(step, &from, salt).await,
            _ => Ok(()),
        }
    }
}
