//! Stand-ins for a launcher, over socket pairs.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Barrier, Mutex};
use std::thread;

use super::{Line, Link, PATIENCE, Session};
use crate::Client;

/// What a launcher was told.
#[derive(Default)]
pub struct Records {
    pending: HashMap<String, String>,
    visible: HashMap<String, String>,
    pub fetched: Vec<String>,
    pub finalized: u32,
}

/// A launcher as strict as Slurm: short requests, and no value visible before a barrier.
pub struct Launcher {
    key_limit: usize,
    value_limit: usize,
    barrier: Barrier,
    pub records: Mutex<Records>,
}

impl Launcher {
    /// Runs `program` on a thread for each rank.
    pub fn run(
        size: u32,
        [key_limit, value_limit]: [usize; 2],
        program: impl Fn(Client) + Sync,
    ) -> Arc<Self> {
        let barrier = Barrier::new(size as usize);
        let launcher =
            Arc::new(Self { key_limit, value_limit, barrier, records: Mutex::default() });
        thread::scope(|scope| {
            for rank in 0..size {
                let (near, far) = UnixStream::pair().unwrap();
                let (launcher, program) = (&launcher, &program);
                scope.spawn(move || launcher.serve(&far));
                scope.spawn(move || {
                    program(Client::new(
                        Session::greet(Link::new(near.into()), rank, size, PATIENCE).unwrap(),
                    ))
                });
            }
        });
        launcher
    }

    fn serve(&self, mut socket: &UnixStream) {
        for request in BufReader::new(socket).lines().map(Result::unwrap) {
            assert!(request.len() < 1023);
            let reply = self.answer(&Line::parse(request.as_bytes()).unwrap());
            writeln!(socket, "cmd={reply}").unwrap();
        }
    }

    fn answer(&self, request: &Line) -> String {
        let field = |name| request.field(name).unwrap().to_owned();
        let records = || self.records.lock().unwrap();
        match field("cmd").as_str() {
            "init" => "response_to_init pmi_version=1 pmi_subversion=1 rc=0".into(),
            "get_maxes" => {
                format!("maxes keylen_max={} vallen_max={}", self.key_limit, self.value_limit)
            }
            "get_my_kvsname" => format!("my_kvsname kvsname={}", "k".repeat(255)),
            "put" => {
                assert!(
                    field("key").len() < self.key_limit && field("value").len() < self.value_limit
                );
                assert_eq!(records().pending.insert(field("key"), field("value")), None);
                "put_result rc=0".into()
            }
            "barrier_in" => {
                if self.barrier.wait().is_leader() {
                    let records = &mut *records();
                    records.visible.extend(records.pending.drain());
                }
                self.barrier.wait();
                "barrier_out".into()
            }
            "get" => {
                records().fetched.push(field("key"));
                match records().visible.get(&field("key")) {
                    Some(value) => format!("get_result rc=0 msg=success value={value}"),
                    None => "get_result rc=-1 msg=no such key".into(),
                }
            }
            "finalize" => {
                records().finalized += 1;
                "finalize_ack".into()
            }
            other => panic!("unknown command {other}"),
        }
    }
}

pub const GREETING: &str = "cmd=response_to_init rc=0\n\
    cmd=maxes keylen_max=64 vallen_max=1024\n\
    cmd=my_kvsname kvsname=k\n";

/// A link on which `replies` are waiting whatever is asked, and the launcher's end of it.
pub fn scripted(replies: &[u8]) -> (Link, UnixStream) {
    let (near, mut far) = UnixStream::pair().unwrap();
    far.write_all(replies).unwrap();
    (Link::new(near.into()), far)
}
