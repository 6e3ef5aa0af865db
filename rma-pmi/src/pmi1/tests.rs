use std::io::Write;
use std::net::{Shutdown, TcpListener};
use std::thread;

use super::fake::{GREETING, Launcher, scripted};
use super::*;
use crate::Client;
use crate::watchdog::watchdog;

const USUAL: [usize; 2] = [64, 1024];

fn value(rank: u32, len: usize) -> Vec<u8> {
    (0..len).map(|index| index as u8 ^ rank as u8).collect()
}

/// Runs `test` as rank 0 of 2, against a launcher that sends `replies` and then hangs up.
fn after<T>(
    replies: &[u8],
    test: impl FnOnce(Client) -> Result<T, PmiError>,
) -> Result<T, PmiError> {
    let (link, far) = scripted(replies);
    far.shutdown(Shutdown::Write).unwrap();
    test(Client::new(Session::greet(link, 0, 2, PATIENCE)?))
}

fn greeted(replies: &str) -> Vec<u8> {
    format!("{GREETING}{replies}").into()
}

#[test]
fn values_of_any_length_arrive_within_any_limits() {
    let _watchdog = watchdog();
    for limits in [USUAL, [12, 4], [16, 17], [usize::MAX; 2]] {
        let launcher = Launcher::run(3, limits, |client| {
            for (key, len) in [("a", 0), ("b", 1), ("c", 7), ("d", 14), ("e-e", 1024)] {
                client.put(key, &value(client.rank(), len)).unwrap();
                client.barrier().unwrap();
                for rank in 0..client.size() {
                    assert_eq!(client.get(rank, key).unwrap(), value(rank, len));
                }
            }
        });
        assert_eq!(launcher.records.lock().unwrap().finalized, 3);
    }
}

#[test]
fn only_what_is_asked_for_is_fetched() {
    let _watchdog = watchdog();
    let launcher = Launcher::run(8, USUAL, |client| {
        client.put("address", b"here").unwrap();
        client.put("other", b"unused").unwrap();
        client.barrier().unwrap();
        if client.rank() == 2 {
            client.get(5, "address").unwrap();
        }
    });
    assert_eq!(launcher.records.lock().unwrap().fetched, ["address.5.0"]);
}

#[test]
fn threads_take_turns() {
    let _watchdog = watchdog();
    Launcher::run(4, [64, 16], |client| {
        client.put("key", &value(client.rank(), 300)).unwrap();
        client.barrier().unwrap();
        let client = &client;
        thread::scope(|scope| {
            for rank in 0..4 {
                scope.spawn(move || assert_eq!(client.get(rank, "key").unwrap(), value(rank, 300)));
            }
        });
    });
}

#[test]
fn misuse_is_an_error_that_leaves_the_client_usable() {
    let _watchdog = watchdog();
    Launcher::run(2, [16, 1024], |client| {
        for key in ["", "a b", "a\n", "A", "a.1", &"a".repeat(33)] {
            assert!(matches!(client.put(key, b""), Err(PmiError::BadKey { .. })));
            assert!(matches!(client.get(0, key), Err(PmiError::BadKey { .. })));
        }
        assert!(matches!(client.put("twelve-chars", b""), Err(PmiError::NoRoom { .. })));
        assert!(matches!(client.put("key", &[0; 1025]), Err(PmiError::TooLong { .. })));
        assert!(matches!(client.get(2, "key"), Err(PmiError::NoSuchRank { .. })));
        assert!(matches!(client.get(0, "never"), Err(PmiError::MissingKey { .. })));
        client.put("key", b"1").unwrap();
        assert!(matches!(client.put("key", b"2"), Err(PmiError::PutTwice { .. })));
        client.barrier().unwrap();
        assert_eq!(client.get(0, "key").unwrap(), b"1");
    });
    Launcher::run(1, [64, 3], |client| {
        assert!(matches!(client.put("key", b"1"), Err(PmiError::NoRoom { .. })));
    });
}

#[test]
fn a_launcher_that_hangs_up_at_any_byte_is_lost() {
    let _watchdog = watchdog();
    let replies = greeted("cmd=barrier_out\n");
    for len in 0..replies.len() {
        assert_eq!(after(&replies[..len], |client| client.barrier()), Err(PmiError::LauncherLost));
    }
    assert_eq!(after(&replies, |client| client.barrier()), Ok(()));
}

#[test]
fn a_bad_greeting_is_malformed() {
    let _watchdog = watchdog();
    let bad_limit = GREETING.replace("1024", "-1");
    let no_name = GREETING.replace("kvsname=k", "");
    for replies in [
        &b"\n"[..],
        b"\xff\0\n",
        b"cmd=maxes\n",
        &[b'x'; 5000],
        bad_limit.as_bytes(),
        no_name.as_bytes(),
    ] {
        assert!(matches!(after(replies, |_| Ok(())), Err(PmiError::Malformed { .. })));
    }
}

#[test]
fn a_refusal_quotes_the_launcher() {
    let _watchdog = watchdog();
    for result in [
        after(b"cmd=response_to_init rc=-1 msg=not today\n", |_| Ok(())),
        after(&greeted("cmd=put_result rc=1 msg=not today\n"), |client| client.put("key", b"")),
        after(&greeted("cmd=barrier_out rc=1 msg=not today\n"), |client| client.barrier()),
        after(&greeted("cmd=get_result rc=1 msg=not today\n"), |client| {
            client.get(1, "key").map(drop)
        }),
    ] {
        assert!(result.unwrap_err().to_string().contains("not today"));
    }
}

#[test]
fn a_bad_or_endless_value_is_malformed() {
    let _watchdog = watchdog();
    let long = format!("value={}+", "00".repeat(400));
    for field in ["", "value=", "value=00", "value=0.", "value=zz.", "value=+", &long] {
        let replies = greeted(&format!("cmd=get_result rc=0 {field}\n").repeat(3));
        let result = after(&replies, |client| client.get(1, "key"));
        assert!(matches!(result, Err(PmiError::Malformed { .. })), "{field}");
    }
}

#[test]
fn a_late_reply_is_not_taken_for_the_next() {
    let _watchdog = watchdog();
    let (link, mut far) = scripted(GREETING.as_bytes());
    let mut session = Session::greet(link, 0, 2, PATIENCE).unwrap();
    session.patience = Duration::from_millis(10);
    assert!(matches!(session.get(1, "first"), Err(PmiError::Silent { .. })));
    far.write_all(b"cmd=get_result rc=0 value=01.\n").unwrap();
    assert!(matches!(session.get(1, "second"), Err(PmiError::Silent { .. })));
}

#[test]
fn dropping_gives_up_on_a_silent_launcher() {
    let _watchdog = watchdog();
    let (link, _far) = scripted(GREETING.as_bytes());
    let mut session = Session::greet(link, 0, 2, PATIENCE).unwrap();
    session.patience = Duration::from_millis(10);
}

#[test]
fn a_port_gives_the_rank_and_the_size() {
    let _watchdog = watchdog();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    for (rank, expected) in [(2, Some((2, 3))), (3, None)] {
        thread::scope(|scope| {
            let rank_side =
                scope.spawn(|| Session::dial(&address, 7).map(|s| (s.rank, s.size)).ok());
            let (mut socket, _) = listener.accept().unwrap();
            let settings = format!("cmd=set size=3\ncmd=set rank={rank}\ncmd=set debug=0\n");
            let replies = format!("cmd=initack\n{settings}{GREETING}cmd=finalize_ack\n");
            socket.write_all(replies.as_bytes()).unwrap();
            assert_eq!(rank_side.join().unwrap(), expected);
        });
    }
    assert!(matches!(Session::dial("no port", 0), Err(PmiError::Unreachable { .. })));
}
