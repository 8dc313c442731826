//! The parts of libfabric's headers that Hawser uses, with their own names. A test has the C compiler check them.
//!
//! The library allocates the structs that are marked `prefix`. Later releases only add to their ends.
#![allow(non_camel_case_types)]

use std::ffi::{c_char, c_int, c_void};

use crate::c_layout::{constants, structs};

pub type Opaque = *mut c_void;

structs! {
    prefix fid { fclass: usize, context: Opaque, ops: *const fi_ops }
    prefix fi_ops {
        size: usize,
        close: unsafe extern "C" fn(*mut fid) -> c_int,
        bind: unsafe extern "C" fn(*mut fid, *mut fid, u64) -> c_int,
        control: unsafe extern "C" fn(*mut fid, c_int, Opaque) -> c_int,
    }
    prefix fid_fabric { fid: fid, ops: *const fi_ops_fabric }
    prefix fi_ops_fabric {
        size: usize,
        domain: unsafe extern "C" fn(*mut fid_fabric, *mut fi_info, *mut *mut fid_domain, Opaque) -> c_int,
        unused: usize,
        eq_open: unsafe extern "C" fn(*mut fid_fabric, *mut fi_eq_attr, *mut *mut fid_eq, Opaque) -> c_int,
    }
    prefix fid_eq { fid: fid, ops: *const fi_ops_eq }
    prefix fi_ops_eq { unused: [usize; 2], readerr: unsafe extern "C" fn(*mut fid_eq, *mut fi_eq_err_entry, u64) -> isize }
    whole fi_eq_attr { size: usize, flags: u64, wait_obj: c_int, signaling_vector: c_int, wait_set: Opaque }
    prefix fi_eq_err_entry { unused: [u64; 3], err: c_int }
    prefix fid_domain { fid: fid, ops: *const fi_ops_domain, mr: *const fi_ops_mr }
    prefix fi_ops_domain {
        size: usize,
        av_open: unsafe extern "C" fn(*mut fid_domain, *mut fi_av_attr, *mut *mut fid_av, Opaque) -> c_int,
        cq_open: unsafe extern "C" fn(*mut fid_domain, *mut fi_cq_attr, *mut *mut fid_cq, Opaque) -> c_int,
        endpoint: unsafe extern "C" fn(*mut fid_domain, *mut fi_info, *mut *mut fid_ep, Opaque) -> c_int,
    }
    prefix fi_ops_mr {
        unused: [usize; 3],
        regattr: unsafe extern "C" fn(*mut fid_domain, *const fi_mr_attr, u64, *mut *mut fid_mr) -> c_int,
    }
    prefix fid_mr { fid: fid, mem_desc: Opaque, key: u64 }
    prefix fi_mr_attr {
        mr_iov: *const libc::iovec, iov_count: usize, access: u64, offset: u64, requested_key: u64, unused: [usize; 3],
        iface: c_int, unused_b: c_int, device as "device.cuda": c_int,
    }
    prefix fid_av { fid: fid, ops: *const fi_ops_av }
    prefix fi_ops_av { size: usize, insert: unsafe extern "C" fn(*mut fid_av, *const u8, usize, *mut u64, u64, Opaque) -> c_int }
    whole fi_av_attr { kind as "type": c_int, rx_ctx_bits: c_int, count: usize, unused: [usize; 4] }
    prefix fid_cq { fid: fid, ops: *const fi_ops_cq }
    prefix fi_ops_cq {
        size: usize,
        read: unsafe extern "C" fn(*mut fid_cq, *mut fi_cq_msg_entry, usize) -> isize,
        unused: usize,
        readerr: unsafe extern "C" fn(*mut fid_cq, *mut fi_cq_err_entry, u64) -> isize,
    }
    whole fi_cq_attr { size: usize, flags: u64, format: c_int, wait_obj: c_int, unused: [usize; 2] }
    whole fi_cq_msg_entry { op_context: Opaque, flags: u64, len: usize }
    prefix fi_cq_err_entry { op_context: Opaque, unused: [u64; 6], err: c_int }
    prefix fid_ep { fid: fid, ops: Opaque, cm: *const fi_ops_cm, msg: *const fi_ops_msg, rma: *const fi_ops_rma }
    prefix fi_ops_cm { unused: [usize; 2], getname: unsafe extern "C" fn(*mut fid_ep, *mut u8, *mut usize) -> c_int }
    prefix fi_ops_msg {
        size: usize,
        recv: unsafe extern "C" fn(*mut fid_ep, *mut u8, usize, Opaque, u64, Opaque) -> isize,
        unused_a: [usize; 2],
        send: unsafe extern "C" fn(*mut fid_ep, *const u8, usize, Opaque, u64, Opaque) -> isize,
        unused_b: [usize; 2],
        inject: unsafe extern "C" fn(*mut fid_ep, *const u8, usize, u64) -> isize,
    }
    prefix fi_ops_rma { size: usize, read: unsafe extern "C" fn(*mut fid_ep, *mut u8, usize, Opaque, u64, u64, u64, Opaque) -> isize }
    whole fi_context2 { internal: [usize; 8] }
    prefix fi_info {
        next: *mut fi_info, caps: u64, mode: u64, addr_format: u32, src_addrlen: usize, dest_addrlen: usize,
        src_addr: Opaque, unused: [usize; 2], tx_attr: *mut fi_tx_attr, rx_attr: *mut fi_rx_attr, ep_attr: *mut fi_ep_attr,
        domain_attr: *mut fi_domain_attr, fabric_attr: *mut fi_fabric_attr,
    }
    prefix fi_tx_attr { unused_a: [u64; 2], op_flags: u64, unused_b: [u64; 2], inject_size: usize, size: usize }
    prefix fi_rx_attr { unused: [u64; 6], size: usize }
    prefix fi_ep_attr { kind as "type": c_int, protocol: u32, protocol_version: u32, max_msg_size: usize }
    prefix fi_domain_attr {
        domain: Opaque, name: *const c_char, threading: c_int, control_progress: c_int, data_progress: c_int,
        resource_mgmt: c_int, av_type: c_int, mr_mode: c_int, mr_key_size: usize,
    }
    prefix fi_fabric_attr { fabric: Opaque, name: *const c_char, prov_name: *const c_char }
}

constants! {
    FI_MSG: u64 = 1 << 1;
    FI_RMA: u64 = 1 << 2;
    FI_READ: u64 = 1 << 8;
    FI_RECV: u64 = 1 << 10;
    FI_SEND: u64 = 1 << 11;
    FI_REMOTE_READ: u64 = 1 << 12;
    FI_HMEM: u64 = 1 << 47;
    FI_LOCAL_COMM: u64 = 1 << 51;
    FI_REMOTE_COMM: u64 = 1 << 52;
    FI_CONTEXT: u64 = 1 << 59;
    FI_CONTEXT2: u64 = 1 << 52;
    FI_SOCKADDR: u32 = 1;
    FI_SOCKADDR_IN6: u32 = 3;
    FI_EP_RDM: c_int = 3;
    FI_THREAD_DOMAIN: c_int = 3;
    FI_PROGRESS_MANUAL: c_int = 2;
    FI_RM_ENABLED: c_int = 2;
    FI_MR_LOCAL: c_int = 1 << 2;
    FI_MR_VIRT_ADDR: c_int = 1 << 4;
    FI_MR_ALLOCATED: c_int = 1 << 5;
    FI_MR_PROV_KEY: c_int = 1 << 6;
    FI_MR_ENDPOINT: c_int = 1 << 9;
    FI_MR_HMEM: c_int = 1 << 10;
    FI_HMEM_CUDA: c_int = 1;
    FI_HMEM_ROCR: c_int = 2;
    FI_CQ_FORMAT_MSG: c_int = 2;
    FI_ENABLE: c_int = 6;
    FI_EAGAIN: isize = 11;
    FI_EAVAIL: isize = 259;
}

/// A struct that we allocate, with room for the fields that later releases have added.
#[repr(C)]
pub struct Roomy<T>(pub T, pub [u64; 16]);

#[cfg(test)]
mod tests {
    #[test]
    fn layouts_and_constants_agree_with_the_c_header() {
        let claims = [super::layout_claims(), super::constant_claims()].concat();
        let headers = ["rdma/fi_cm.h", "rdma/fi_rma.h", "rdma/fi_errno.h"];
        crate::c_layout::check(&headers, &claims, "libfabric-dev");
    }
}
