//! Carries tiles of the factor between ranks. This is all of the communication but for collectives.

use futures::future::try_join_all;
use rma_async::{Frozen, Result, World};

use crate::tiling::{At, Tiling};

#[derive(Clone)]
pub struct Post {
    pub world: World,
    pub tiling: Tiling,
}

impl Post {
    /// Sends one of our tiles to each of its readers. They all read the same memory.
    pub async fn send(self, at: At, tile: Frozen<f64>) -> Result<()> {
        let mut sends = Vec::new();
        for reader in self.tiling.readers(at) {
            sends.push(self.world.peer(reader)?.send(self.tiling.tag(at), tile.clone()));
        }
        try_join_all(sends).await?;
        Ok(())
    }

    /// Receives a tile from its owner. A large one takes no memory here before this is awaited, and
    /// the library bounds what small ones take.
    pub async fn receive(self, at: At) -> Result<Frozen<f64>> {
        let owner = self.world.peer(self.tiling.owner(at))?;
        Ok(owner.recv(self.tiling.tag(at)).await?.into_buffer().freeze())
    }
}
