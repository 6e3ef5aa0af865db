//! Operations move along on any executor, in every mode and place, whatever the program does.

#[path = "../support/data.rs"]
mod data;
#[path = "../support/mod.rs"]
mod support;

mod computing;
mod executors;
mod fairness;
mod pipes;
mod places;
mod spans;
mod spinning;
mod tour;
mod wake_ups;
