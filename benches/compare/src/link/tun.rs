//! Makes a TUN device. This is the only unsafe code here: one ioctl.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;

use rustix::ioctl::{Opcode, Updater, ioctl, opcode};

pub const FILE: &str = "/dev/net/tun";
const TUNSETIFF: Opcode = opcode::write::<i32>(b'T', 202);
const IFF_TUN: u16 = 0x0001;
const IFF_NO_PI: u16 = 0x1000;

/// The kernel's `struct ifreq`, with the flags at the start of its union.
#[derive(Default)]
#[repr(C, align(8))]
struct Request {
    name: [u8; 16],
    flags: u16,
    rest: [u8; 22],
}

const _: () = assert!(size_of::<Request>() == 40);

/// In this thread's namespace. Each read or write of the file is one IP packet.
pub fn create(name: &str) -> io::Result<File> {
    let file = File::options().read(true).write(true).open(FILE)?;
    let mut request = Request { flags: IFF_TUN | IFF_NO_PI, ..Request::default() };
    request.name[..15].iter_mut().zip(name.bytes()).for_each(|(to, byte)| *to = byte);
    // SAFETY: on this file TUNSETIFF reads and writes one `struct ifreq`, which is at most 40 bytes.
    // `Request` has no padding, and any bytes are valid for it.
    unsafe { ioctl(&file, Updater::<TUNSETIFF, Request>::new(&mut request)) }?;
    Ok(file)
}
