//! Whole graphs on the driver.

mod capturing;
mod enqueue;
mod foreign;
mod instance;
mod lower;
mod params;
mod places;
mod spot;
mod transfers;

pub(crate) use capturing::Capturing;
pub(crate) use foreign::{Imported, Semaphore};
pub(crate) use instance::{Edit, Instance, launched_in_capture};
pub(crate) use lower::Style;
pub(crate) use places::{FillCall, Places};
