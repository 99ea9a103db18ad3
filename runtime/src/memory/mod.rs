//! How much memory there is, how much a model will take, and how the loaded models share it.

mod budget;
mod fit;
pub(crate) mod host;
mod machine;
mod plan;
mod planner;
mod threads;

pub(crate) use budget::{Allowance, Budget, Room};
pub use machine::Machine;
pub use plan::Plan;
