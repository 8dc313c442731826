//! Sends, receives and probes. The common ones lock the engine once and allocate nothing.

use std::ffi::c_int;

use hawser_core::runtime::{Mpi, lock};
use hawser_core::{CommId, MessageId, Mode, Pattern, RequestId, Source, Subject, TypeId};
use hawser_data::UserBuf;
use hawser_proto::Result;

use crate::abi::Abi;
use crate::arg::Buffer;
use crate::body::datatype::user_data;
use crate::failure::Outcome;
use crate::handle::Handle;
use crate::status::{Wanted, conclude, report};

/// One body for each send mode, around a call of the engine.
macro_rules! sends {
    ($($call:path => $result:ty { $($name:ident $mode:ident),+ })+) => {$($(
        #[inline(always)]
        pub fn $name(
            buffer: Buffer, count: usize, datatype: TypeId, to: Option<c_int>, tag: c_int, comm: CommId,
        ) -> Result<$result> {
            let mut mpi = lock()?;
            let data = buffer.data(count, mpi.types.committed(datatype)?)?;
            $call(&mut mpi, comm, to, tag, data, Mode::$mode)
        }
    )+)+};
}

#[inline(always)]
fn start_send(
    mpi: &mut Mpi,
    comm: CommId,
    to: Option<c_int>,
    tag: c_int,
    data: UserBuf,
    mode: Mode,
) -> Result<RequestId> {
    mpi.p2p().start_send(comm, to, tag, data, mode)
}

fn init_send(
    mpi: &mut Mpi,
    comm: CommId,
    to: Option<c_int>,
    tag: c_int,
    data: UserBuf,
    mode: Mode,
) -> Result<RequestId> {
    mpi.p2p().init_send(comm, to, tag, data, mode)
}

sends! {
    Mpi::send => () { send Standard, ssend Synchronous, unbuffered_send Unbuffered }
    start_send => RequestId { isend Standard, issend Synchronous, unbuffered_isend Unbuffered }
    init_send => RequestId { send_init Standard, ssend_init Synchronous, bsend_init Buffered, unbuffered_send_init Unbuffered }
}

pub fn bsend(
    buffer: Buffer,
    count: usize,
    datatype: TypeId,
    to: Option<c_int>,
    tag: c_int,
    comm: CommId,
) -> Result<()> {
    let data = user_data(buffer, count, datatype)?;
    lock()?.send_buffered(comm, to, tag, data)
}

pub fn ibsend(
    buffer: Buffer,
    count: usize,
    datatype: TypeId,
    to: Option<c_int>,
    tag: c_int,
    comm: CommId,
) -> Result<RequestId> {
    bsend(buffer, count, datatype, to, tag, comm).and(Ok(RequestId::COMPLETED))
}

#[inline(always)]
pub fn recv<A: Abi>(
    buffer: Buffer,
    count: usize,
    datatype: TypeId,
    source: Source,
    tag: Option<c_int>,
    comm: CommId,
    status: Wanted<A>,
) -> Outcome<()> {
    let mut mpi = lock()?;
    let into = buffer.data(count, mpi.types.committed(datatype)?)?;
    conclude(status, mpi.receive(Pattern { comm, source, tag }, into)?)
}

#[inline(always)]
pub fn irecv(
    buffer: Buffer,
    count: usize,
    datatype: TypeId,
    source: Source,
    tag: Option<c_int>,
    comm: CommId,
) -> Result<RequestId> {
    let mut mpi = lock()?;
    let into = buffer.data(count, mpi.types.committed(datatype)?)?;
    mpi.p2p().start_receive(Pattern { comm, source, tag }, into)
}

pub fn recv_init(
    buffer: Buffer,
    count: usize,
    datatype: TypeId,
    source: Source,
    tag: Option<c_int>,
    comm: CommId,
) -> Result<RequestId> {
    let mut mpi = lock()?;
    let into = buffer.data(count, mpi.types.committed(datatype)?)?;
    mpi.p2p().init_receive(Pattern { comm, source, tag }, into)
}

#[inline(always)]
pub fn sendrecv<A: Abi>(
    send_buffer: Buffer,
    send_count: usize,
    send_type: TypeId,
    to: Option<c_int>,
    send_tag: c_int,
    buffer: Buffer,
    count: usize,
    datatype: TypeId,
    source: Source,
    tag: Option<c_int>,
    comm: CommId,
    status: Wanted<A>,
) -> Outcome<()> {
    let mut mpi = lock()?;
    let data = send_buffer.data(send_count, mpi.types.committed(send_type)?)?;
    let into = buffer.data(count, mpi.types.committed(datatype)?)?;
    conclude(status, mpi.send_receive(to, send_tag, data, Pattern { comm, source, tag }, Some(into))?)
}

pub fn sendrecv_replace<A: Abi>(
    buffer: Buffer,
    count: usize,
    datatype: TypeId,
    to: Option<c_int>,
    send_tag: c_int,
    source: Source,
    tag: Option<c_int>,
    comm: CommId,
    status: Wanted<A>,
) -> Outcome<()> {
    let mut mpi = lock()?;
    let data = buffer.data(count, mpi.types.committed(datatype)?)?;
    conclude(status, mpi.send_receive(to, send_tag, data, Pattern { comm, source, tag }, None)?)
}

pub fn isendrecv(
    send_buffer: Buffer,
    send_count: usize,
    send_type: TypeId,
    to: Option<c_int>,
    send_tag: c_int,
    buffer: Buffer,
    count: usize,
    datatype: TypeId,
    source: Source,
    tag: Option<c_int>,
    comm: CommId,
) -> Result<RequestId> {
    let (data, into) = (user_data(send_buffer, send_count, send_type)?, user_data(buffer, count, datatype)?);
    lock()?.p2p().start_send_receive(to, send_tag, data, Pattern { comm, source, tag }, into)
}

pub fn isendrecv_replace(
    buffer: Buffer,
    count: usize,
    datatype: TypeId,
    to: Option<c_int>,
    send_tag: c_int,
    source: Source,
    tag: Option<c_int>,
    comm: CommId,
) -> Result<RequestId> {
    let data = user_data(buffer, count, datatype)?;
    lock()?.start_send_receive_replace(to, send_tag, data, Pattern { comm, source, tag })
}

pub fn probe<A: Abi>(source: Source, tag: Option<c_int>, comm: CommId, status: Wanted<A>) -> Result<()> {
    report(status, lock()?.probe(Pattern { comm, source, tag })?);
    Ok(())
}

pub fn iprobe<A: Abi>(source: Source, tag: Option<c_int>, comm: CommId, status: Wanted<A>) -> Result<bool> {
    let found = lock()?.test_for(|engine| engine.p2p().peek_message(Pattern { comm, source, tag }))?;
    Ok(found.map(|found| report(status, found)).is_some())
}

pub fn mprobe<A: Abi>(
    source: Source,
    tag: Option<c_int>,
    comm: CommId,
    status: Wanted<A>,
) -> Result<MessageId> {
    let pattern = Pattern { comm, source, tag };
    let (message, found) =
        lock()?.wait_on(Subject::Probe(pattern), |engine| engine.p2p().claim_message(pattern))?;
    report(status, found);
    Ok(message)
}

pub fn improbe<A: Abi>(
    source: Source,
    tag: Option<c_int>,
    comm: CommId,
    status: Wanted<A>,
) -> Result<(bool, Option<MessageId>)> {
    let claimed = lock()?.test_for(|engine| engine.p2p().claim_message(Pattern { comm, source, tag }))?;
    let Some((message, found)) = claimed else { return Ok((false, None)) };
    report(status, found);
    Ok((true, Some(message)))
}

pub fn imrecv<A: Abi>(
    buffer: Buffer,
    count: usize,
    datatype: TypeId,
    message: &mut Handle<A, MessageId>,
) -> Result<RequestId> {
    let mut mpi = lock()?;
    let into = buffer.data(count, mpi.types.committed(datatype)?)?;
    let request = mpi.p2p().start_matched_receive(message.get("message")?, into)?;
    message.clear();
    Ok(request)
}

pub fn mrecv<A: Abi>(
    buffer: Buffer,
    count: usize,
    datatype: TypeId,
    message: &mut Handle<A, MessageId>,
    status: Wanted<A>,
) -> Outcome<()> {
    let request = imrecv(buffer, count, datatype, message)?;
    conclude(status, lock()?.wait(request)?)
}
