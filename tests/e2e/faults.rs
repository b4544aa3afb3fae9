//! Crashes, a machine that runs out of something, and input just past each limit.

mod bounds;
mod crashes;
mod shortages;
