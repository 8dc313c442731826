//! The parts of `<infiniband/verbs.h>` and `<rdma/rdma_cma.h>` that Hawser uses, with the headers' own names.
//!
//! A test has the C compiler check every offset, size and constant here. A struct marked `prefix` is
//! allocated by the library, and only its start is declared.
#![allow(non_camel_case_types)]

use std::ffi::{c_char, c_int, c_void};

use crate::c_layout::{constants, structs};

pub type Opaque = *mut c_void;

structs! {
    prefix ibv_device { unused: [usize; 2], node_type: c_int, transport_type: c_int, name: [c_char; 64], dev_name: [c_char; 64], dev_path: [c_char; 256] }
    prefix ibv_context {
        device: *mut ibv_device,
        unused_a: [usize; 11],
        poll_cq as "ops.poll_cq": unsafe extern "C" fn(Opaque, c_int, *mut ibv_wc) -> c_int,
        req_notify_cq as "ops.req_notify_cq": unsafe extern "C" fn(Opaque, c_int) -> c_int,
        unused_b: [usize; 7],
        post_srq_recv as "ops.post_srq_recv":
            unsafe extern "C" fn(Opaque, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int,
        unused_c: [usize; 4],
        post_send as "ops.post_send":
            unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int,
        post_recv as "ops.post_recv":
            unsafe extern "C" fn(*mut ibv_qp, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int,
        unused_d: [usize; 5], cmd_fd: c_int, async_fd: c_int, num_comp_vectors: c_int,
    }
    prefix ibv_comp_channel { context: Opaque, fd: c_int }
    prefix ibv_mr { unused_a: [usize; 4], handle: u32, lkey: u32, rkey: u32 }
    prefix ibv_qp { unused: [usize; 6], handle: u32, qp_num: u32 }
    whole ibv_device_attr {
        unused_a: [u64; 13], hw_ver: u32, max_qp: c_int, max_qp_wr: c_int, unused_c: [u32; 4], max_cqe: c_int,
        max_mr: c_int, unused_d: [u32; 1], max_qp_rd_atom: c_int, unused_e: [u32; 2], max_qp_init_rd_atom: c_int,
        unused_f: [u32; 13], max_srq: c_int, max_srq_wr: c_int, max_srq_sge: c_int, unused_g: [u8; 3],
        phys_port_cnt: u8,
    }
    prefix ibv_port_attr {
        state: u32, max_mtu: u32, active_mtu: u32, gid_tbl_len: c_int, unused_a: [u32; 4], pkey_tbl_len: u16,
        lid: u16, unused_b: [u8; 10], link_layer: u8, flags: u8, port_cap_flags2: u16,
    }
    whole ibv_wc {
        wr_id: u64, status: u32, opcode: u32, vendor_err: u32, byte_len: u32, imm_data: u32, unused: [u32; 5],
    }
    whole ibv_async_event { port_num as "element.port_num": c_int, unused_a: c_int, event_type: u32, unused_b: [u64; 0] }
    whole ibv_sge { addr: u64, length: u32, lkey: u32 }
    whole ibv_recv_wr { wr_id: u64, next: *mut ibv_recv_wr, sg_list: *mut ibv_sge, num_sge: c_int }
    whole ibv_send_wr {
        wr_id: u64, next: *mut ibv_send_wr, sg_list: *mut ibv_sge, num_sge: c_int, opcode: u32,
        send_flags: u32, imm_data: u32, remote_addr as "wr.rdma.remote_addr": u64, rkey as "wr.rdma.rkey": u32,
        remote_qkey as "wr.ud.remote_qkey": u32, unused: [u64; 9],
    }
    whole ibv_ece { vendor_id: u32, options: u32, comp_mask: u32, }
    whole ibv_srq_init_attr {
        srq_context: Opaque, max_wr as "attr.max_wr": u32, max_sge as "attr.max_sge": u32,
        srq_limit as "attr.srq_limit": u32,
    }
    whole ibv_qp_cap {
        max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32, max_inline_data: u32,
    }
    whole ibv_qp_init_attr {
        qp_context: Opaque, send_cq: Opaque, recv_cq: Opaque, srq: Opaque, cap: ibv_qp_cap, qp_type: u32,
        sq_sig_all: c_int,
    }
    whole ibv_global_route { dgid: [u64; 2], flow_label: u32, sgid_index: u8, hop_limit: u8, traffic_class: u8 }
    whole ibv_ah_attr {
        grh: ibv_global_route, dlid: u16, sl: u8, src_path_bits: u8, static_rate: u8, is_global: u8, port_num: u8,
    }
    whole ibv_qp_attr {
        qp_state: u32, cur_qp_state: u32, path_mtu: u32, path_mig_state: u32, qkey: u32, rq_psn: u32,
        sq_psn: u32, dest_qp_num: u32, qp_access_flags: u32, cap: ibv_qp_cap, ah_attr: ibv_ah_attr,
        alt_ah_attr: ibv_ah_attr, pkey_index: u16, unused_a: [u8; 4], max_rd_atomic: u8,
        max_dest_rd_atomic: u8, min_rnr_timer: u8, port_num: u8, timeout: u8, retry_cnt: u8, rnr_retry: u8,
        unused_b: [u32; 1],
    }
    prefix rdma_event_channel { fd: c_int }
    prefix rdma_cm_id { verbs: *mut ibv_context }
    whole rdma_conn_param {
        private_data: *const u8, private_data_len: u8, responder_resources: u8, initiator_depth: u8,
        unused: [u8; 4], qp_num: u32,
    }
    prefix rdma_cm_event {
        id: *mut rdma_cm_id, listen_id: Opaque, event: u32, status: c_int, conn as "param.conn": rdma_conn_param,
    }
}

constants! {
    IBV_TRANSPORT_IB: c_int = 0;
    IBV_TRANSPORT_IWARP: c_int = 1;
    IBV_PORT_ACTIVE: u32 = 4;
    IBV_EVENT_CQ_ERR: u32 = 0;
    IBV_EVENT_DEVICE_FATAL: u32 = 8;
    IBV_EVENT_PORT_ACTIVE: u32 = 9;
    IBV_EVENT_PORT_ERR: u32 = 10;
    IBV_EVENT_LID_CHANGE: u32 = 11;
    IBV_EVENT_PKEY_CHANGE: u32 = 12;
    IBV_EVENT_GID_CHANGE: u32 = 18;
    IBV_EVENT_SRQ_ERR: u32 = 14;
    IBV_LINK_LAYER_ETHERNET: u8 = 2;
    IBV_QPF_GRH_REQUIRED: u8 = 1;
    IBV_FORK_UNNEEDED: c_int = 2;
    IBV_ACCESS_LOCAL_WRITE: c_int = 1;
    IBV_ACCESS_REMOTE_WRITE: c_int = 2;
    IBV_ACCESS_REMOTE_READ: c_int = 4;
    IBV_ACCESS_RELAXED_ORDERING: c_int = 1 << 20;
    IBV_QPT_RC: u32 = 2;
    IBV_QPT_UD: u32 = 4;
    IBV_QPS_RESET: u32 = 0;
    IBV_QPS_INIT: u32 = 1;
    IBV_QPS_RTR: u32 = 2;
    IBV_QPS_RTS: u32 = 3;
    IBV_QPS_ERR: u32 = 6;
    IBV_QP_STATE: c_int = 1;
    IBV_QP_ACCESS_FLAGS: c_int = 1 << 3;
    IBV_QP_PKEY_INDEX: c_int = 1 << 4;
    IBV_QP_PORT: c_int = 1 << 5;
    IBV_QP_QKEY: c_int = 1 << 6;
    IBV_QP_AV: c_int = 1 << 7;
    IBV_QP_PATH_MTU: c_int = 1 << 8;
    IBV_QP_TIMEOUT: c_int = 1 << 9;
    IBV_QP_RETRY_CNT: c_int = 1 << 10;
    IBV_QP_RNR_RETRY: c_int = 1 << 11;
    IBV_QP_RQ_PSN: c_int = 1 << 12;
    IBV_QP_MAX_QP_RD_ATOMIC: c_int = 1 << 13;
    IBV_QP_MIN_RNR_TIMER: c_int = 1 << 15;
    IBV_QP_SQ_PSN: c_int = 1 << 16;
    IBV_QP_MAX_DEST_RD_ATOMIC: c_int = 1 << 17;
    IBV_QP_DEST_QPN: c_int = 1 << 20;
    IBV_WR_RDMA_WRITE: u32 = 0;
    IBV_WR_SEND: u32 = 2;
    IBV_WR_SEND_WITH_IMM: u32 = 3;
    IBV_WR_RDMA_READ: u32 = 4;
    IBV_SEND_SIGNALED: u32 = 2;
    IBV_SEND_INLINE: u32 = 8;
    IBV_WC_SUCCESS: u32 = 0;
    RDMA_PS_TCP: c_int = 0x106;
    RDMA_CM_EVENT_ADDR_RESOLVED: u32 = 0;
    RDMA_CM_EVENT_ROUTE_RESOLVED: u32 = 2;
    RDMA_CM_EVENT_CONNECT_REQUEST: u32 = 4;
    RDMA_CM_EVENT_ESTABLISHED: u32 = 9;
}

#[cfg(test)]
mod tests {
    #[test]
    fn layouts_and_constants_agree_with_the_c_header() {
        let claims = [super::layout_claims(), super::constant_claims()].concat();
        crate::c_layout::check(&["rdma/rdma_cma.h"], &claims, "libibverbs-dev and librdmacm-dev");
    }
}
