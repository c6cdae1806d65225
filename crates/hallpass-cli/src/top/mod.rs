//! The live view: `scan` reads the store into a `ranking`, which `view` draws on the `screen`.

mod ranking;
pub mod scan;
pub mod screen;
mod text;
pub mod view;
