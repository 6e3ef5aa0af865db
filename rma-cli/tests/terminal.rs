//! Jobs that are started from an interactive shell, on a pseudo-terminal.

mod common;

use std::fs::File;
use std::io::{Read, Write};

use common::{RMA, Running, eventually, piped, pseudo_terminal};
use rustix::io::ioctl_fionbio;

/// Says `ready1` and then `got` with the line that it has read. The echo of the command has neither.
const ASK: &str = "echo ready$((1)); read x </dev/tty; echo got$x";
/// Has borrowed the terminal by the time that it says `ready1`.
const BORROW: &str = "stty sane </dev/tty; echo ready$((1))";

struct Session {
    terminal: File,
    screen: String,
    _shell: Running,
}

impl Session {
    /// A shell in which `$RMA` is `rma`, and that has been given `line`.
    fn start(line: &str) -> Self {
        let (terminal, far) = pseudo_terminal();
        ioctl_fionbio(&terminal, true).unwrap();
        // Tests that are run in the background inherit an ignored SIGINT.
        let mut shell = piped("env");
        shell.args([
            "--default-signal",
            "setsid",
            "--ctty",
            "bash",
            "--norc",
            "--noediting",
            "-b",
            "-i",
        ]);
        shell.envs([("RMA", RMA), ("PS1", "prompt>"), ("HISTFILE", "/dev/null"), ("LC_ALL", "C")]);
        shell.stdin(far.try_clone().unwrap()).stdout(far.try_clone().unwrap()).stderr(far);
        let mut this = Self { terminal, screen: String::new(), _shell: Running::start(&mut shell) };
        this.on("prompt>", &format!("{line}\n"));
        this
    }

    /// Waits for `text`, and gives what has come before it since the last call.
    fn expect(&mut self, text: &str) -> String {
        eventually(&format!("{text:?} appears"), || {
            let mut bytes = Vec::new();
            // The read ends with an error, when nothing more is waiting.
            let _ = self.terminal.read_to_end(&mut bytes);
            print!("{}", String::from_utf8_lossy(&bytes));
            self.screen += &String::from_utf8_lossy(&bytes);
            self.screen.contains(text)
        });
        let screen = std::mem::take(&mut self.screen);
        let (before, after) = screen.split_once(text).unwrap();
        self.screen = after.into();
        before.into()
    }

    /// Waits for `text`, and types `keys`.
    fn on(&mut self, text: &str, keys: &str) {
        self.expect(text);
        self.terminal.write_all(keys.as_bytes()).unwrap();
    }
}

/// Rank 0 of two runs `script`. Typed input is not relayed, so the test may type ahead.
fn job(script: &str) -> String {
    format!("$RMA run -n 2 sh -c '[ $RMA_RANK = 0 ] || exit 0; {script}' </dev/null")
}

#[test]
fn ctrl_c_stops_a_loop_and_a_script_whoever_has_the_terminal() {
    for start in ["echo ready$((1))", BORROW] {
        let each = format!(
            "for i in 1 2; do {}; echo after$i; done",
            job("eval \"$START\"; exec sleep 1000")
        );
        for line in [r#"eval "$LOOP""#, r#"bash -c "$LOOP""#] {
            let set = format!("export START='{start}' LOOP='{}'", each.replace('\'', r"'\''"));
            let mut session = Session::start(&format!("{set}; {line}"));
            session.on("ready1", "\x03");
            assert!(!session.expect("prompt>").contains("after1"));
        }
    }
}

#[test]
fn rank_0_reads_the_terminal_and_a_script_gets_it_back() {
    let line = format!("export JOB='{}'", job(ASK).replace('\'', r"'\''"));
    let mut session = Session::start(&format!(r#"{line}; sh -c "$JOB"'; {ASK}'"#));
    for answer in ["42", "43"] {
        session.on("ready1", &format!("{answer}\n"));
        session.expect(&format!("got{answer}"));
    }
}

#[test]
fn rank_0_reads_the_terminal_within_a_command_substitution() {
    let mut session = Session::start(&format!("echo $({})", job(&ASK.replace("));", ")) >&2;"))));
    session.on("ready1", "42\n");
    session.expect("got42");
}

#[test]
fn the_other_ranks_have_no_terminal_and_take_none_of_what_is_typed() {
    let mut session = Session::start(&format!("$RMA run -n 2 sh -c '{ASK}' </dev/null"));
    session.on("No such device", "42\n");
    session.expect("got42");
}

#[test]
fn a_prompt_while_a_large_job_starts_stops_nothing_for_good() {
    let mut session = Session::start(&job(ASK).replace("-n 2", "-n 100"));
    session.on("ready1", "42\n");
    session.expect("got42");
}

#[test]
fn input_still_reaches_rank_0_after_it_has_used_the_terminal() {
    let script = format!("{BORROW}; read x </dev/tty; echo got$x; read x; echo got$x");
    let mut session = Session::start(&format!("$RMA run -n 1 sh -c '{script}'"));
    session.on("ready1", "42\n");
    session.on("got42", "43\n");
    session.expect("got43");
}

#[test]
fn ctrl_z_suspends_a_job_that_has_the_terminal() {
    let mut session = Session::start(&job(&format!("{BORROW}; read x </dev/tty; echo got$x")));
    session.on("ready1", "\x1a");
    session.on("Stopped", "fg\n42\n");
    session.expect("got42");
}

#[test]
fn a_job_in_the_background_stops_until_it_is_in_the_foreground() {
    let mut session = Session::start(&format!("{} &", job(ASK)));
    session.on("Stopped", "fg\n42\n");
    session.expect("got42");
}

#[test]
fn a_job_that_can_never_get_the_terminal_fails() {
    // The subshell exits, which leaves the job's group with no shell to control it.
    let until_then = "until [ $(cut -d' ' -f8 /proc/$$/stat) = $$ ]; do sleep 0.01; done";
    let mut session =
        Session::start(&format!("({{ {until_then}; {}; echo status$?; }} &)", job(ASK)));
    session.expect("run the job in the foreground");
    session.expect("status1");
}
