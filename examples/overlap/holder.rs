//! Rank 0, which holds the image, times the others and checks their work. It sleeps while they run.

use std::time::Instant;

use rma_async::{Buf, World};

use crate::image::{TILE, WIDTH, develop, generate, share};
use crate::{Args, IMAGE, LIGHT, PASSES, Result, SUMMARY, TIMELINE, WAYS, timeline};

struct Run {
    seconds: f64,
    verified: bool,
    /// The timeline of the first worker that had anything to do.
    marks: Vec<f64>,
}

pub async fn run(world: &World, args: &Args) -> Result<()> {
    let image = load(world, args)?.freeze();
    let region = world.expose(image.clone())?;
    for rank in 1..world.size() {
        let worker = world.peer(rank)?;
        worker.send_value(IMAGE, region.grant(&worker)?).await?;
    }
    let [blocking, overlapped] = time_passes(world).await?;
    let blocking = collect(world, &image, blocking).await?;
    let overlapped = collect(world, &image, overlapped).await?;

    let (speedup, verified) =
        (blocking.seconds / overlapped.seconds, blocking.verified && overlapped.verified);
    let (ranks, transport) = (world.size(), world.endpoint().transport_name());
    if args.json {
        let report = serde_json::json!({
            "ranks": ranks, "transport": transport, "blocking_s": blocking.seconds,
            "overlapped_s": overlapped.seconds, "speedup": speedup, "verified": verified,
        });
        println!("{report}");
    } else {
        println!(
            "{} pixels in {} tiles, {ranks} ranks over {transport}\n",
            image.len(),
            image.len().div_ceil(TILE)
        );
        println!("blocking    {:7.1} ms", blocking.seconds * 1e3);
        println!("overlapped  {:7.1} ms   speedup {speedup:.2}", overlapped.seconds * 1e3);
        print!(
            "{}",
            timeline::draw(&[("blocking", &blocking.marks), ("overlapped", &overlapped.marks)])
        );
        println!(
            "\n{}",
            if verified { "verified: both match a serial computation" } else { "NOT verified" }
        );
    }
    if verified { Ok(()) } else { Err("the results differ from a serial computation".into()) }
}

fn load(world: &World, args: &Args) -> Result<Buf<u8>> {
    if let Some(path) = &args.file {
        let bytes = std::fs::read(path)
            .map_err(|error| format!("cannot read {}: {error}", path.display()))?;
        return Ok(world.buf_from(&bytes)?);
    }
    let mut pixels = world.buf(if args.small { 4 * TILE + 12_345 } else { 64 << 20 })?;
    generate(&mut pixels);
    Ok(pixels)
}

/// The median time of each way.
async fn time_passes(world: &World) -> Result<[f64; 2]> {
    let mut all = WAYS.map(|_| Vec::new());
    for _ in 0..=PASSES {
        for times in &mut all {
            // Started before the barrier, so that our own waking up cannot shorten the time.
            let start = Instant::now();
            world.barrier().await?;
            world.barrier().await?;
            times.push(start.elapsed().as_secs_f64());
        }
    }
    Ok(all.map(|mut times| {
        times[1..].sort_by(f64::total_cmp);
        times[1 + PASSES / 2]
    }))
}

/// Receives the results of one way, and checks them.
async fn collect(world: &World, image: &[u8], seconds: f64) -> Result<Run> {
    let mut run = Run { seconds, verified: true, marks: Vec::new() };
    for rank in 1..world.size() {
        let worker = world.peer(rank)?;
        let (light, columns) =
            (worker.recv::<f32>(LIGHT).await?, worker.recv::<u32>(SUMMARY).await?);
        run.verified &= matches_serial(
            &image[share(image.len(), rank - 1, world.size() - 1)],
            &light,
            &columns,
        );
        let marks = worker.recv::<f64>(TIMELINE).await?;
        if run.marks.is_empty() {
            run.marks = marks.to_vec();
        }
    }
    Ok(run)
}

fn matches_serial(pixels: &[u8], light: &[f32], columns: &[u32]) -> bool {
    let (mut expected, mut expected_columns) = ([0.0; WIDTH], [0; WIDTH]);
    let rows_match = pixels.chunks(WIDTH).zip(light.chunks(WIDTH)).all(|(row, light)| {
        develop(row, &mut expected, &mut expected_columns);
        *light == expected[..row.len()]
    });
    pixels.len() == light.len() && rows_match && *columns == expected_columns
}
