//! A branch of the tree that starts a large job: it logs in to further hosts for `mpirun`, and only carries bytes.

use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ExitCode};

use anyhow::Result;
use hawser_sys::signals::Signals;
use rustix::process::Signal;

use crate::control::UNHEARD;
use crate::poller::raise_descriptor_limit;
use crate::tunnel::{self, ERRORS, Message, Tunnel};

/// What a shell gives for a command that it cannot find.
const NOT_RUN: i32 = 127 << 8;

pub fn main() -> Result<ExitCode> {
    if super::callback::is_mute() {
        return Ok(UNHEARD.into());
    }
    // Batch systems send these to every process of a job. The daemons pass them on through us.
    let signals = Signals::catch(&[Signal::CHILD, Signal::TERM, Signal::USR1, Signal::USR2])?;
    let (open_files, mut tunnel) = (raise_descriptor_limit(), Tunnel::new(super::greet_on_stdio()?));
    let mut children: Vec<Option<Child>> = Vec::new();
    while tunnel.wire.is_open() {
        tunnel.turn(Some(signals.as_fd()))?;
        while let Some(message) = tunnel.wire.take()? {
            match message {
                Message::Start(orders) => {
                    for (index, order) in orders.iter().enumerate() {
                        children.push(match tunnel::start(order.command(open_files)) {
                            Ok((child, streams)) => tunnel.add(index, streams).map(|()| Some(child))?,
                            Err(error) => {
                                tunnel
                                    .wire
                                    .send(&Message::Data((index, ERRORS), format!("{error:#}").into()));
                                tunnel.wire.send(&Message::Exited(index, NOT_RUN));
                                None
                            }
                        });
                    }
                }
                Message::Data((index, ERRORS), _) => {
                    children[index].iter_mut().for_each(|child| _ = child.kill())
                }
                Message::Data(pipe, bytes) => tunnel.deliver(pipe, &bytes),
                Message::Exited(..) => {}
            }
        }
        while signals.take().is_some() {
            for (index, child) in children.iter_mut().enumerate() {
                if let Some(status) = child.as_mut().and_then(|child| child.try_wait().ok()?) {
                    // Our own host's daemon has had no answer, so mpirun does not hear us either.
                    if index == 0 && status.code() == Some(UNHEARD.into()) {
                        return Ok(UNHEARD.into());
                    }
                    tunnel.read((index, ERRORS));
                    tunnel.wire.send(&Message::Exited(index, status.into_raw()));
                    *child = None;
                }
            }
        }
    }
    Ok(if children.is_empty() { UNHEARD.into() } else { ExitCode::SUCCESS })
}
