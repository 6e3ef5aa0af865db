//! [`Counter`].

use crate::window::{NoEpochs, Window};
use crate::{Operation, Remote, Result, World};

/// A number that all ranks of a world draw from, to deal out tasks. It lives on the first rank, whose program takes no part.
#[derive(Debug)]
pub struct Counter {
    world: World,
    word: Remote<u64>,
    _window: Window<u64, NoEpochs>,
}

impl Counter {
    /// Makes a counter at zero. It is a [collective](World::barrier) of `world`.
    ///
    /// # Errors
    ///
    /// As for [`Window::allocate`].
    ///
    /// # Cancel safety
    ///
    /// Once it has been polled, the world's next collective may fail.
    pub async fn new(world: &World) -> Result<Self> {
        let window = Window::<u64, NoEpochs>::allocate(world, (world.rank() == 0).into()).await?;
        Ok(Self { world: world.clone(), word: window.target(0).await?, _window: window })
    }

    /// Gives the next number, which no other call on any rank gets.
    ///
    /// # Cancel safety
    ///
    /// The number is drawn all the same, and is lost.
    pub fn draw(&self) -> Operation<u64> {
        self.word.fetch_add(0, 1)
    }

    /// Sets the counter to zero, after the draws of all ranks and before their next. It takes two barriers of the world.
    ///
    /// # Errors
    ///
    /// As for [`World::barrier`].
    ///
    /// # Cancel safety
    ///
    /// Once it has been polled, the world's next collective may fail.
    pub async fn reset(&self) -> Result<()> {
        self.word.flush().await?;
        self.world.barrier().await?;
        if self.world.rank() == 0 {
            self.word.store(0, 0).await?;
        }
        self.world.barrier().await
    }
}
