//! One-way streams through the reader's memory.

mod adapters;
mod end;
mod message;
mod reader;
mod reservation;
mod writer;

pub use message::PipeMessage;
pub use reader::PipeReader;
pub use reservation::Reservation;
pub use writer::PipeWriter;
