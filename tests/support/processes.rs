//! Runs the calling test again in new processes, under a watchdog.
//!
//! There the test starts from the top, and its first `run` executes the body and exits. So a test
//! may run several times only with one body, and varies it through the environment.

use std::io::Read;
use std::os::unix::process::ExitStatusExt;
use std::process::{self, Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;
use std::{env, thread};

use rma_async::{Result, World};
use rma_launch::{Job, Member};
use rustix::process::{
    Resource, Rlimit, Signal, getrlimit, set_parent_process_death_signal, setrlimit,
};

use super::{ON_FABRIC, ON_TCP, PATIENCE, one_thread_runtime, procfs};

/// Set in every process that a test starts, to a value that only that test uses.
const MARK: &str = "TEST_STARTED_BY";
const FINISHED: &str = "the body of the test finished";

#[must_use]
pub struct Processes {
    /// `None` for one process with no launcher.
    ranks: Option<u32>,
    env: Vec<(&'static str, String)>,
    keep_going: bool,
    patience: Duration,
}

#[must_use]
pub struct Outcome {
    status: i32,
    output: String,
    started: usize,
    mark: String,
}

/// Runs `body` in a process of its own, where it must succeed.
pub fn alone(body: impl FnOnce()) {
    Processes::one().run(body).succeeds();
}

/// As [`alone`], on `futures::executor`.
pub fn alone_async(body: impl Future<Output = Result<()>>) {
    alone(|| futures::executor::block_on(body).unwrap());
}

/// As [`alone`], on a tokio runtime of one thread, and with as many files as the system allows.
pub fn alone_on_tokio(body: impl Future<Output = Result<()>>) {
    alone(|| {
        let limit = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
        one_thread_runtime().block_on(body).unwrap();
    });
}

/// Runs `body` in each of `ranks` processes, where it must succeed.
pub fn job(ranks: u32, body: impl AsyncFnOnce(World) -> Result<()>) {
    Processes::ranks(ranks).join(body).succeeds();
}

/// Joins the job and runs `body`, on a tokio runtime of one thread.
pub fn as_rank(body: impl AsyncFnOnce(World) -> Result<()>) {
    one_thread_runtime().block_on(async { body(World::init().await?).await }).unwrap();
}

/// Starts the body of this test once more. That process dies with the thread that starts it.
pub fn again() -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(env::args_os().skip(1));
    command
}

/// Whether this is the process that the test began in, and not one that it has started.
pub fn is_watchdog() -> bool {
    env::var_os(MARK).is_none()
}

/// A number that the test passed with [`Processes::env`], or that the launcher set.
pub fn number_from_env(name: &str) -> usize {
    env::var(name).unwrap().parse().unwrap()
}

fn transport_settings() -> Vec<(&'static str, String)> {
    let inherited = |name| (name, env::var(name).unwrap_or_default());
    if ON_FABRIC {
        vec![
            ("RMA_TRANSPORT", "fabric".into()),
            ("RMA_PROVIDER", "tcp".into()),
            inherited("RMA_LIBFABRIC"),
        ]
    } else if ON_TCP {
        vec![("RMA_TRANSPORT", "tcp".into()), inherited("RMA_ENCRYPTION")]
    } else {
        Vec::new()
    }
}

impl Processes {
    pub fn one() -> Self {
        Self { ranks: None, env: Vec::new(), keep_going: false, patience: PATIENCE }
    }

    pub fn ranks(ranks: u32) -> Self {
        Self { ranks: Some(ranks), ..Self::one() }
    }

    pub fn env(mut self, name: &'static str, value: impl ToString) -> Self {
        self.env.push((name, value.to_string()));
        self
    }

    pub fn keep_going(self) -> Self {
        Self { keep_going: true, ..self }
    }

    pub fn patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    /// Runs `body` [as a rank](as_rank).
    pub fn join(self, body: impl AsyncFnOnce(World) -> Result<()>) -> Outcome {
        self.run(|| as_rank(body))
    }

    pub fn run(self, body: impl FnOnce()) -> Outcome {
        if is_watchdog() {
            return self.watch();
        }
        if !Member::is_launched() {
            // If the watchdog itself is killed, a hang must not live on.
            set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
        }
        if let Some(ranks) = self.ranks.filter(|_| !Member::is_launched()) {
            let job = Job::new(env::current_exe().unwrap(), ranks).args(env::args_os().skip(1));
            job.keep_going(self.keep_going).run().unwrap().end_process();
        }
        body();
        eprintln!("{FINISHED}");
        process::exit(0);
    }

    fn watch(self) -> Outcome {
        let test = thread::current().name().expect("a test's thread has its name").to_owned();
        let mark = format!("{}/{test}", process::id());
        let (mut reader, writer) = std::io::pipe().unwrap();
        let mut child = Command::new(env::current_exe().unwrap())
            .args(["--exact", "--nocapture", "--include-ignored", &test])
            .env_clear()
            .envs(env::vars_os().filter(|(name, _)| !name.to_string_lossy().starts_with("RMA_")))
            .envs(transport_settings())
            .envs(self.env)
            .env(MARK, &mark)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(writer)
            .spawn()
            .unwrap();
        let (sender, receiver) = mpsc::channel();
        thread::spawn(move || {
            let mut bytes = Vec::new();
            reader.read_to_end(&mut bytes).unwrap();
            sender.send(String::from_utf8_lossy(&bytes).into_owned())
        });
        let output = receiver.recv_timeout(self.patience);
        if output.is_err() {
            child.kill().unwrap();
        }
        let status = child.wait().unwrap();
        Outcome {
            output: output.unwrap_or_else(|_| {
                panic!("it hangs, after:\n{}", receiver.recv_timeout(PATIENCE).unwrap_or_default())
            }),
            status: status.code().unwrap_or_else(|| 128 + status.signal().unwrap()),
            started: self.ranks.unwrap_or(1) as usize,
            mark,
        }
    }
}

impl Outcome {
    #[track_caller]
    pub fn succeeds(&self) {
        self.ends(0, self.started);
    }

    /// Checks the exit status, and how many processes came to the end of the body.
    #[track_caller]
    pub fn ends(&self, status: i32, finished: usize) {
        let seen = (self.status, self.output.matches(FINISHED).count());
        assert_eq!(seen, (status, finished), "(status, finished), after:\n{}", self.output);
    }

    #[track_caller]
    pub fn says(&self, words: &str) {
        assert!(self.output.contains(words), "{words:?} is not in:\n{}", self.output);
    }

    /// All that the processes wrote to standard error.
    pub fn output(&self) -> &str {
        &self.output
    }

    /// The processes that descend from this test and still run.
    pub fn survivors(&self) -> Vec<u32> {
        procfs::processes_with(&format!("{MARK}={}", self.mark))
    }
}
