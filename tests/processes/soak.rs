//! A server plays the [random program](crate::model) with clients that are stopped and killed at random, and
//! with one that is left alone. It lasts a few seconds, or `SOAK_SECONDS`.

use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use rma_async::{Address, Endpoint, Listener, Peer, Result};
use tokio::time::timeout;

use crate::data::Random;
use crate::model::{Cast, Program, assert_follows_a_death, play};
use crate::support::kernel::{malloc_held, resume, stop};
use crate::support::processes::{Processes, again, number_from_env};
use crate::support::{MIB, ON_NETWORK, PATIENCE, one_thread_runtime, procfs, settles_at};

const SERVER: &str = "TEST_SERVER";
const SEED: u64 = 100;
/// Set in the seeds of the client that is left alone.
const STEADY: u64 = 1 << 62;
const VICTIMS: usize = 3;
const ROUNDS: usize = 5;

async fn play_as(end: usize, peer: Peer, seed: u64) -> Result<()> {
    play(Cast::Connection(peer, end), &Program::for_connection(&mut Random(seed), 200), |_| {})
        .await
}

/// Connects and plays, again and again, until its input ends.
async fn be_client(address: Address) -> Result<()> {
    let (endpoint, input) =
        (Endpoint::new()?, std::thread::spawn(|| std::io::stdin().lines().count()));
    for seed in (number_from_env("SEED") as u64..).take_while(|_| !input.is_finished()) {
        let server = endpoint.connect(&address).await?;
        server.send_value(SEED, seed).await?;
        play_as(1, server, seed).await?;
    }
    Ok(())
}

/// Tells whether the client has played to the end.
async fn serve(client: Peer) -> bool {
    let Ok(seed) = client.recv_value::<u64>(SEED).await else { return false };
    let outcome = timeout(PATIENCE, play_as(0, client.clone(), seed)).await;
    let outcome =
        outcome.unwrap_or_else(|_| panic!("seed {seed} hangs: {:#?}", client.endpoint().pending()));
    assert!(outcome.is_ok() || seed & STEADY == 0, "seed {seed}: {outcome:?}");
    outcome.inspect_err(assert_follows_a_death).is_ok()
}

fn start_client(address: &Address, seed: u64) -> Child {
    let mut command = again();
    command.env(SERVER, address.to_string()).env("SEED", seed.to_string());
    command.stdin(Stdio::piped()).spawn().unwrap()
}

fn kill_client(mut client: Child) {
    client.kill().unwrap();
    assert_eq!(client.wait().unwrap().signal(), Some(libc::SIGKILL), "it had failed by itself");
}

/// Starts, stops and kills clients until `deadline`, and gives the number of kills.
fn torment(address: &Address, deadline: Instant, mut random: Random) -> usize {
    let seed = |random: &mut Random| (random.below(1 << 30) as u64) << 20;
    let mut steady = start_client(address, STEADY | seed(&mut random));
    let mut victims: Vec<_> =
        (0..VICTIMS).map(|_| start_client(address, seed(&mut random))).collect();
    let mut kills = VICTIMS;
    while Instant::now() < deadline {
        // Loading libfabric takes a third of a second.
        std::thread::sleep(Duration::from_millis(
            random.below(if ON_NETWORK { 600 } else { 100 }) as u64
        ));
        let stopped = victims[random.below(VICTIMS)].id();
        stop(stopped);
        std::thread::sleep(Duration::from_millis(random.below(20) as u64));
        resume(stopped);
        kill_client(victims.remove(0));
        victims.push(start_client(address, seed(&mut random)));
        kills += 1;
    }
    victims.into_iter().for_each(kill_client);
    assert!(steady.wait().unwrap().success());
    kills
}

/// Gives the kills, and the programs that were played to their end.
async fn round(listener: &Listener, time: Duration, seed: u64) -> Result<(usize, usize)> {
    let (address, deadline) = (listener.address().clone(), Instant::now() + time);
    let tormentor = std::thread::spawn(move || torment(&address, deadline, Random(seed)));
    let (mut sessions, mut whole) = (FuturesUnordered::new(), 0);
    loop {
        tokio::select! {
            client = listener.accept() => sessions.push(serve(client?)),
            Some(is_whole) = sessions.next() => whole += usize::from(is_whole),
            () = tokio::time::sleep(Duration::from_millis(100)) => {
                if tormentor.is_finished() && sessions.is_empty() {
                    return Ok((tormentor.join().unwrap(), whole));
                }
            }
        }
    }
}

/// The heap takes a new segment, twice as large, when it has retired so much. The rest must not grow at all.
fn holdings(server: &Endpoint) -> (usize, usize, usize) {
    let files = procfs::open_files("self").into_iter().filter(|file| !file.contains("rma-heap"));
    (files.count(), procfs::Holdings::now().threads, server.resources().registrations())
}

async fn be_server(seconds: u64) -> Result<()> {
    let server = Endpoint::new()?;
    let (listener, mut first, mut total) = (server.listen("127.0.0.1:0")?, None, 0);
    let before = holdings(&server);
    for number in 0..ROUNDS {
        let (kills, whole) =
            round(&listener, Duration::from_secs(seconds) / ROUNDS as u32, number as u64).await?;
        // The first client makes it open its transport.
        let &mut (held, allocated) = first.get_or_insert_with(|| {
            settles_at(before.1, || holdings(&server).1.min(before.1));
            (holdings(&server), malloc_held())
        });
        settles_at(true, || holdings(&server) <= held);
        let (stats, resident) = (server.stats(), procfs::memory("RssShmem"));
        eprintln!(
            "{kills} kills, {whole} whole programs; {} fds, {} bytes allocated, {resident} of the heap resident, {} in use, {} retired",
            procfs::open_files("self").len(),
            malloc_held(),
            stats.heap_used(),
            stats.heap_retired(),
        );
        assert!(
            malloc_held() < allocated + 8 * MIB
                && resident < 64 * MIB
                && stats.heap_used() < 4 * MIB
        );
        assert!(server.pending().is_empty(), "{:#?}", server.pending());
        total += whole;
    }
    assert!(total > 0, "no program has been played to its end");
    Ok(())
}

#[test]
fn a_server_outlives_its_clients_and_does_not_grow() {
    let seconds = std::env::var("SOAK_SECONDS").map_or(4, |text| text.trim().parse().unwrap());
    let outcome =
        Processes::one().patience(2 * PATIENCE + Duration::from_secs(seconds)).run(|| {
            let role = async {
                match std::env::var(SERVER) {
                    Ok(address) => be_client(address.parse()?).await,
                    Err(_) => be_server(seconds).await,
                }
            };
            one_thread_runtime().block_on(role).unwrap();
        });
    outcome.ends(0, 1 + ROUNDS);
    print!("{}", outcome.output());
}
