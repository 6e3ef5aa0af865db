//! What all ranks of a program do together.

use std::process::ExitCode;

use rma_async::{Builder, Pod, Remote, Token, World};

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Runs `rank` in a launcher's job, or with no launcher on two ranks, and reports its error.
pub async fn run(builder: Builder, rank: impl AsyncFnOnce(&World) -> Result<()>) -> ExitCode {
    let world = match builder.init_or_spawn(2).await {
        Ok(world) => world,
        Err(error) => return fail(error.to_string()),
    };
    // Report before closing: no rank exits until all have closed, and once one has exited with an
    // error the launcher ends the rest.
    let outcome =
        rank(&world).await.map_err(|error| fail(format!("rank {}: {error}", world.rank())));
    match (outcome, world.close().await) {
        (Ok(()), Ok(())) => ExitCode::SUCCESS,
        (Ok(()), Err(error)) => fail(error.to_string()),
        (Err(status), _) => status,
    }
}

fn fail(why: String) -> ExitCode {
    // One write, so that the lines of different ranks do not mix.
    let line = format!("{}: {why}\n", env!("CARGO_BIN_NAME"));
    eprint!("{line}");
    ExitCode::FAILURE
}

/// Trades the token of our region for a handle to that of every rank, in their order.
pub async fn attach_all<T: Pod>(world: &World, ours: Token<T>) -> Result<Vec<Remote<T>>> {
    let mut remotes = Vec::new();
    for (rank, &token) in world.allgather(&[ours]).await?.iter().enumerate() {
        remotes.push(world.peer(rank)?.attach(token).await?);
    }
    Ok(remotes)
}
