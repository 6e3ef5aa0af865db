//! Short programs that between them send every kind of frame. What comes from the peer may be anything.

use std::cell::RefCell;

use futures::future::LocalBoxFuture;
use futures::{FutureExt, try_join};

use super::GUARD;
use crate::service::{Client, Server, Service, async_trait};
use crate::window::{Fence, Locks, Pscw, Window};
use crate::{Buf, Layout, Peer, Reduction, Region, Remote, Result, World};

pub(super) struct Actor<'a> {
    pub(super) world: World,
    pub(super) peer: Peer,
    pub(super) guards: &'a RefCell<Vec<Buf<u8>>>,
}

#[derive(Clone, Copy)]
pub(super) struct Scene {
    pub(super) play: for<'a> fn(Actor<'a>) -> LocalBoxFuture<'a, Result<()>>,
    pub(super) ranks: usize,
    pub(super) closes: bool,
}

macro_rules! scenes {
    ($($name:ident($ranks:literal, $closes:literal),)*) => {
        pub(super) const SCENES: &[Scene] =
            &[$(Scene { play: |actor| actor.$name().boxed_local(), ranks: $ranks, closes: $closes }),*];
    };
}

scenes! {
    messages(2, false),
    transfers(2, false),
    packets(2, false),
    leases(2, false),
    pipes(2, false),
    calls(2, false),
    collectives(3, false),
    splits(3, false),
    fences(3, false),
    epochs(3, false),
    locks(3, false),
    closing(3, true),
    mishaps(2, false),
    losses(3, true),
    pages(2, false),
}

struct Echo;

#[async_trait]
impl Service for Echo {
    type Request = Vec<u8>;
    type Reply = Vec<u8>;

    async fn call(&self, _: Peer, request: Vec<u8>) -> Vec<u8> {
        request
    }
}

impl Actor<'_> {
    /// A buffer between two guards.
    fn buf(&self, len: usize) -> Result<Buf<u8>> {
        let mut front = self.world.buf_from(&vec![GUARD; len + 128])?;
        let mut middle = front.split_off(64)?;
        self.guards.borrow_mut().extend([front, middle.split_off(len)?]);
        middle.fill(0);
        Ok(middle)
    }

    async fn meet(&self) -> Result<()> {
        try_join!(self.peer.send_value(9, 0u8), self.peer.recv_value::<u8>(9)).map(drop)
    }

    async fn swap<T: crate::Pod>(
        &self,
        region: &Region<Buf<T>>,
        is_granted: bool,
    ) -> Result<Remote<T>> {
        let token = if is_granted { region.grant(&self.peer)? } else { region.token() };
        self.peer.send_value(8, token).await?;
        self.peer.attach(self.peer.recv_value(8).await?).await
    }

    async fn messages(self) -> Result<()> {
        for len in [0, 24, 5000] {
            let (posted, sent) =
                (self.peer.recv_into(1, self.buf(len)?), self.peer.send(1, self.buf(len)?));
            let late = self.peer.send(2, self.buf(len)?);
            try_join!(async { Ok(posted.await?) }, async { Ok::<_, crate::Error>(sent.await?) })?;
            self.peer.recv::<u8>(2).await?;
            late.await?;
        }
        Ok(())
    }

    async fn transfers(self) -> Result<()> {
        for is_granted in [false, true] {
            let region = self.world.expose(self.buf(5000)?)?;
            let remote = self.swap(&region, is_granted).await?;
            for len in [8, 5000] {
                let buffer = remote.put_notify(0, self.buf(len)?, 1).await?;
                remote.get_notify(0, buffer, 1).await?;
                self.peer.notified_many(1, 2).await?;
            }
            self.meet().await?;
            let late = remote.put(0, self.buf(5000)?);
            region.revoke().await?;
            drop(late.await);
        }
        Ok(())
    }

    async fn pages(self) -> Result<()> {
        let endpoint = self.world.endpoint();
        let pool = endpoint.pool(self.buf(6 * 2000)?, 2000).map_err(crate::Error::from)?;
        let region = endpoint.expose(pool.take([4, 0])?)?;
        self.peer.send_value(8, region.grant(&self.peer)?).await?;
        let remote = self.peer.attach(self.peer.recv_value(8).await?).await?;
        let pages = remote.put(0, pool.take([5, 1])?).await?;
        let pages = remote.get(0, pages).await?;
        self.meet().await?;
        let (sent, retracted) =
            (self.peer.send(1, pages), self.peer.send(2, region.revoke().await?));
        drop(retracted.cancel().await);
        self.peer.recv_into(1, pool.take([3, 2])?).await?;
        sent.await?;
        Ok(())
    }

    async fn packets(self) -> Result<()> {
        let (bytes, words) =
            (self.world.expose(self.buf(40_000)?)?, self.world.expose(self.world.buf::<u64>(64)?)?);
        let (far_bytes, far_words) =
            (self.swap(&bytes, true).await?, self.swap(&words, true).await?);
        far_words.fetch_add(3, 1).await?;
        far_words.get_accumulate(0, self.world.buf(16)?, Reduction::scaled_sum(3)).await?;
        for layout in [Layout::strided(5, &[(4000, 9)])?, Layout::indexed([7..9, 0..3])?] {
            let buffer = far_bytes.select(&layout).put(1, self.buf(layout.len())?).await?;
            far_bytes.select(&layout).get(1, buffer).await?;
        }
        let mut batch = self.peer.batch();
        batch.put(&far_bytes, 8, &[1; 8])?;
        let (read, swapped) = (batch.get(&far_bytes, 0, 3)?, batch.swap(&far_words, 1, 2)?);
        let replies = batch.finish().await?;
        replies.read(read, &mut [0; 3]).and(replies.value(swapped))?;
        self.meet().await
    }

    async fn leases(self) -> Result<()> {
        let (gift, large) =
            (self.peer.alloc::<u8>(100).await?, self.peer.alloc::<u8>(60_000).await?);
        let waiting = self.peer.alloc::<u8>(50_000);
        drop(gift.put(0, self.buf(100)?));
        gift.deliver(1).await?;
        drop((self.peer.recv::<u8>(1).await?, large));
        drop(waiting.await?);
        self.peer.alloc::<u8>(64 << 10).await?.put_value(0, 1).await?;
        self.meet().await
    }

    async fn pipes(self) -> Result<()> {
        let mut reader = self.peer.pipe_reader::<u16>("pipe", 128)?;
        let mut writer = self.peer.pipe_writer::<u16>("pipe").await?;
        let write = async {
            for len in [1, 100, 0, 100, 3000, 20] {
                writer.send(vec![7; len]).await?;
            }
            writer.close().await
        };
        let read = async {
            while reader.recv().await?.is_some() {}
            Ok(())
        };
        try_join!(write, read).map(drop)
    }

    async fn calls(self) -> Result<()> {
        let (server, client) =
            (Server::new(Echo), Client::<Vec<u8>, Vec<u8>>::new(self.peer.clone()));
        let call = async {
            drop(client.call(&vec![1]));
            try_join!(client.call(&vec![2; 9]), client.call(&vec![3; 5000]))?;
            self.meet().await?;
            server.drain();
            Ok(())
        };
        try_join!(server.serve_peer(self.peer.clone()), call).map(drop)
    }

    async fn collectives(self) -> Result<()> {
        self.world.barrier().await?;
        self.world.allreduce_value(1u64, Reduction::SUM).await?;
        self.world.broadcast(1, self.buf(20_000)?).await?;
        self.world.allreduce(self.world.buf::<u32>(3000)?, Reduction::MAX).await?;
        self.world.allgather(&[1u8; 3]).await?;
        self.world.alltoall(self.buf(30)?).await?;
        Ok(())
    }

    async fn splits(self) -> Result<()> {
        let pair = self.world.split(self.world.rank() / 2, 0).await?;
        let unanswered = pair.peer(pair.size() - 1)?.recv::<u8>(1);
        pair.barrier().await?;
        if (self.world.rank(), pair.rank(), pair.size()) == (0, 0, 2) {
            drop(unanswered.await);
        }
        Ok(())
    }

    async fn fences(self) -> Result<()> {
        let epoch =
            Window::<u8, Fence>::from_buf(&self.world, self.buf(100)?).await?.fence().await?;
        drop(epoch.target(self.peer.rank()).await?.put_value(99, 1));
        epoch.next_read_only().await?.end().await?.free().await?;
        Ok(())
    }

    async fn epochs(self) -> Result<()> {
        let (mut window, rank) =
            (Window::<u8, Pscw>::from_buf(&self.world, self.buf(100)?).await?, self.peer.rank());
        for _ in 0..2 {
            let exposure = window.post([rank]).await?;
            let access = exposure.start([rank]).await?;
            drop(access.target(rank).await?.put_value(99, 1));
            access.complete().await?;
            window = exposure.wait().await?;
        }
        window.free().await?;
        Ok(())
    }

    async fn locks(self) -> Result<()> {
        let window = Window::<u8, Locks>::from_buf(&self.world, self.buf(100)?).await?;
        for rank in [0, 1, 0] {
            let lock = window.lock(rank).await?;
            drop((lock.put_value(99, 1), window.lock_shared(rank)));
            lock.unlock().await?;
        }
        drop(window.try_lock_shared(1).await?);
        window.lock_all().await?.unlock().await?;
        window.lock_local().await?.unlock().await?;
        Ok(())
    }

    async fn mishaps(self) -> Result<()> {
        let (kept, gift) = (self.peer.alloc::<u8>(64).await?, self.peer.alloc::<u8>(4000).await?);
        drop(gift.put_value(4000, 1));
        drop((gift.deliver(1).await, self.peer.recv::<u8>(1).await));
        let mut reader = self.peer.pipe_reader::<u8>("pipe", 128)?;
        self.peer.pipe_writer::<u8>("pipe").await?.send(vec![7; 9]).await?;
        while let Ok(Some(_)) = reader.recv().await {}
        self.meet().await?;
        // It takes the place of the gift.
        drop((self.peer.alloc::<u8>(4000).await?, kept));
        self.meet().await
    }

    async fn losses(self) -> Result<()> {
        if self.world.rank() == 2 {
            self.world.peer(1)?.disconnect();
        }
        drop(self.world.close().await);
        Ok(())
    }

    async fn closing(self) -> Result<()> {
        // It closes whatever has failed, since the others wait for that.
        let (held, met) = (self.peer.alloc::<u8>(1).await, self.world.barrier().await);
        let unreceived = self.peer.send(1, self.buf(5000)?);
        self.world.close().await?;
        drop(unreceived.await);
        held.and(met)
    }
}
