//! The rank's side of the protocol, against a real launcher.

#[macro_use]
mod common;

use std::process::{self, Command};
use std::{env, thread};

use common::{join, next_notice};
use rma_launch::{LaunchError, Leave, Member, Notice};

fn rank_from_env() -> u32 {
    env::var("RMA_RANK").unwrap().parse().unwrap()
}

#[test]
fn without_a_launcher_there_is_no_member() {
    assert!(!Member::is_launched());
    assert!(Member::from_env().unwrap().is_none());
}

job_test!(values_put_before_a_barrier_are_there_after_it, ranks: 5, || {
    let member = join();
    assert_eq!((member.rank(), member.size()), (rank_from_env(), 5));
    for (round, len) in [0, 1, 65536].into_iter().enumerate() {
        member.put(&format!("{round}/{}", member.rank()), &vec![member.rank() as u8; len]).unwrap();
        member.barrier().unwrap();
        for rank in 0..5 {
            assert_eq!(member.get(&format!("{round}/{rank}")).unwrap(), vec![rank; len]);
        }
    }
});

job_test!(misuse_is_an_error_and_the_member_lives_on, ranks: 1, || {
    let member = join();
    assert!(matches!(Member::from_env(), Err(LaunchError::JoinedTwice)));
    assert!(matches!(member.get("k"), Err(LaunchError::MissingKey { .. })));
    assert!(matches!(member.put("k", &[0; 65537]), Err(LaunchError::TooLong { .. })));
    assert!(matches!(member.get(&"k".repeat(1025)), Err(LaunchError::TooLong { .. })));
    member.barrier().unwrap();
});

job_test!(a_barrier_names_a_rank_that_never_joined, ranks: 3, || {
    if rank_from_env() != 1 {
        let member = join();
        for _ in 0..2 {
            assert!(matches!(member.barrier(), Err(LaunchError::RankGone { rank: 1 })));
        }
        assert_eq!(next_notice(&member), Notice::Gone { rank: 1, is_orderly: false });
    }
});

job_test!(closing_tells_nobody_but_breaks_the_barrier, ranks: 2, || {
    let member = join();
    if member.rank() == 0 {
        return member.leave(Leave::Closed);
    }
    assert!(matches!(member.barrier(), Err(LaunchError::RankGone { rank: 0 })));
    assert_eq!(member.poll_notice(), None);
});

job_test!(leaving_early_is_announced_while_the_rank_lives, ranks: 2, || {
    let member = join();
    if member.rank() == 0 {
        member.leave(Leave::Early { is_orderly: true });
        return assert_eq!(next_notice(&member), Notice::Gone { rank: 1, is_orderly: false });
    }
    assert!(member.barrier().is_err());
    assert_eq!(next_notice(&member), Notice::Gone { rank: 0, is_orderly: true });
    assert_eq!(member.poll_notice(), None);
});

job_test!(a_leave_survives_an_exit_with_unread_notices, ranks: 3, runs: 10, status: 0, || {
    let member = join();
    if member.rank() == 1 {
        assert!(member.barrier().is_err());
        member.leave(Leave::Early { is_orderly: true });
    } else if member.rank() == 2 {
        assert_eq!(next_notice(&member), Notice::Gone { rank: 0, is_orderly: false });
        assert_eq!(next_notice(&member), Notice::Gone { rank: 1, is_orderly: true });
    }
});

job_test!(a_blocked_call_holds_up_neither_polling_nor_leaving, ranks: 2, || {
    let member = join();
    if member.rank() == 1 {
        return assert_eq!(next_notice(&member), Notice::Gone { rank: 0, is_orderly: true });
    }
    thread::scope(|scope| {
        let barrier = scope.spawn(|| member.barrier());
        assert!((0..1000).all(|_| member.poll_notice().is_none()));
        member.leave(Leave::Early { is_orderly: true });
        assert!(barrier.join().unwrap().is_err());
    });
});

job_test!(a_rank_that_does_not_read_loses_no_notice_and_blocks_nobody, ranks: 400, || {
    let member = join();
    member.barrier().unwrap();
    if member.rank() == 1 {
        (2..400).for_each(|_| assert!(matches!(next_notice(&member), Notice::Gone { .. })));
        member.put("all gone", b"").unwrap();
    } else if member.rank() == 0 {
        while member.get("all gone").is_err() {
            thread::sleep(std::time::Duration::from_millis(5));
        }
        let mut gone: Vec<_> = (1..400).map(|_| next_notice(&member)).collect();
        gone.sort_by_key(|notice| if let Notice::Gone { rank, .. } = notice { *rank } else { 0 });
        assert!(gone.into_iter().eq((1..400).map(|rank| Notice::Gone { rank, is_orderly: false })));
    }
});

job_test!(only_one_process_joins_as_a_rank, ranks: 1, || {
    match env::var("CHILD").as_deref() {
        Ok("early") => assert!(matches!(Member::from_env(), Ok(Some(_)))),
        Ok(_) => assert!(matches!(Member::from_env(), Err(LaunchError::NotInherited { .. }))),
        Err(_) => {
            let child = |when| {
                let mut command = Command::new(env::current_exe().unwrap());
                command.args(env::args_os().skip(1)).env("CHILD", when).status().unwrap()
            };
            assert!(child("early").success());
            assert!(matches!(Member::from_env(), Err(LaunchError::Refused { rank: 0 })));
            assert!(child("late").success());
        }
    }
});

job_test!(children_do_not_hide_that_a_member_is_gone, ranks: 2, || {
    let sleep = || Command::new("sleep").arg("1000").spawn().unwrap();
    let before = sleep();
    let member = join();
    let children = [before, sleep()];
    member.barrier().unwrap();
    if member.rank() == 1 {
        assert_eq!(next_notice(&member), Notice::Gone { rank: 0, is_orderly: false });
        rustix::process::kill_process(pid_of(&member), rustix::process::Signal::KILL).unwrap();
        process::exit(0);
    }
    let [mut first, _second] = children;
    member.put("pid", &first.id().to_le_bytes()).unwrap();
    drop(member);
    assert!(!first.wait().unwrap().success());
});

fn pid_of(member: &Member) -> rustix::process::Pid {
    let bytes = member.get("pid").unwrap().try_into().unwrap();
    rustix::process::Pid::from_raw(i32::from_le_bytes(bytes)).unwrap()
}
