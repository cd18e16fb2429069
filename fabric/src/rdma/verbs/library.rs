//! The two libraries, loaded on first use, so that a program starts where they are missing.
//!
//! Of `rdma_sys`, use only types and the inline verbs, which call through a device's own table. One
//! call of a function that it declares `extern` makes the libraries a condition of starting.

use std::ffi::{c_char, c_int, c_void};
use std::io;
use std::mem::ManuallyDrop;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering};

use libloading::Library;
use rdma_sys::{
    ibv_async_event, ibv_comp_channel, ibv_context, ibv_cq, ibv_device_attr, ibv_mr, ibv_pd,
    ibv_qp, ibv_qp_attr, ibv_qp_init_attr, ibv_srq, ibv_srq_init_attr, rdma_cm_event, rdma_cm_id,
    rdma_conn_param, rdma_event_channel,
};

macro_rules! functions {
    ($($file:literal { $($name:ident($($argument:ty),*) $(-> $result:ty)?;)* })*) => {
        pub(super) struct Functions {
            $($(pub(super) $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*)*
        }

        fn open() -> Result<Functions, String> {
            $(
                let missing = |_| format!("{} is missing or too old; install rdma-core", $file);
                // SAFETY: these libraries' initialisers have no precondition.
                let library = unsafe { Library::new($file) }.map_err(missing)?;
                let library = ManuallyDrop::new(library);
                // SAFETY: the types are those of the headers, and the library is never unloaded.
                $(let $name = *unsafe { library.get(stringify!($name).as_bytes()) }.map_err(missing)?;)*
            )*
            Ok(Functions { $($($name,)*)* })
        }
    };
}

functions! {
    "libibverbs.so.1" {
        ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
        ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
        ibv_ack_async_event(*mut ibv_async_event);
        ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
        ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, u32) -> *mut ibv_mr;
        ibv_dereg_mr(*mut ibv_mr) -> c_int;
        ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
        ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
        ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
        ibv_destroy_cq(*mut ibv_cq) -> c_int;
        ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
        ibv_ack_cq_events(*mut ibv_cq, u32);
        ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
        ibv_destroy_srq(*mut ibv_srq) -> c_int;
        ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, u32) -> c_int;
        ibv_wc_status_str(u32) -> *const c_char;
    }
    "librdmacm.so.1" {
        rdma_get_devices(*mut c_int) -> *mut *mut ibv_context;
        rdma_free_devices(*mut *mut ibv_context);
        rdma_create_event_channel() -> *mut rdma_event_channel;
        rdma_destroy_event_channel(*mut rdma_event_channel);
        rdma_create_id(*mut rdma_event_channel, *mut *mut rdma_cm_id, *mut c_void, u32) -> c_int;
        rdma_destroy_id(*mut rdma_cm_id) -> c_int;
        rdma_migrate_id(*mut rdma_cm_id, *mut rdma_event_channel) -> c_int;
        rdma_set_option(*mut rdma_cm_id, c_int, c_int, *const c_void, usize) -> c_int;
        rdma_bind_addr(*mut rdma_cm_id, *const c_void) -> c_int;
        rdma_listen(*mut rdma_cm_id, c_int) -> c_int;
        rdma_get_src_port(*mut rdma_cm_id) -> u16;
        rdma_resolve_addr(*mut rdma_cm_id, *const c_void, *const c_void, c_int) -> c_int;
        rdma_resolve_route(*mut rdma_cm_id, c_int) -> c_int;
        rdma_create_qp(*mut rdma_cm_id, *mut ibv_pd, *mut ibv_qp_init_attr) -> c_int;
        rdma_destroy_qp(*mut rdma_cm_id);
        rdma_connect(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
        rdma_accept(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
        rdma_reject(*mut rdma_cm_id, *const c_void, u8) -> c_int;
        rdma_disconnect(*mut rdma_cm_id) -> c_int;
        rdma_get_cm_event(*mut rdma_event_channel, *mut *mut rdma_cm_event) -> c_int;
        rdma_ack_cm_event(*mut rdma_cm_event) -> c_int;
    }
}

static LOADED: OnceLock<Result<Functions, String>> = OnceLock::new();

/// Refuses a forked child: the libraries would hand it the device contexts that its parent is using.
pub(super) fn load() -> io::Result<&'static Functions> {
    static LOADER: AtomicU32 = AtomicU32::new(0);
    let own = std::process::id();
    let first = LOADER.compare_exchange(0, own, Ordering::SeqCst, Ordering::SeqCst);
    if first.is_err_and(|loader| loader != own) {
        let why = "this process was forked from one that had opened RDMA; spawn it instead";
        return Err(io::Error::new(io::ErrorKind::Unsupported, why));
    }
    let loaded = LOADED.get_or_init(open).as_ref();
    loaded.map_err(|why| io::Error::new(io::ErrorKind::Unsupported, why.as_str()))
}

/// For the owner of an object that the libraries made.
pub(super) fn loaded() -> &'static Functions {
    LOADED.get().and_then(|loaded| loaded.as_ref().ok()).expect("the libraries made this object")
}

pub(super) type RegisterDmaBuf =
    unsafe extern "C" fn(*mut ibv_pd, u64, usize, u64, c_int, u32) -> *mut ibv_mr;

/// `ibv_reg_dmabuf_mr`, which came with rdma-core 34. For a caller that has a device.
pub(super) fn register_dma_buf() -> Option<RegisterDmaBuf> {
    // SAFETY: the library is loaded for good already, and the type is that of the header.
    unsafe { Some(*Library::new("libibverbs.so.1").ok()?.get(b"ibv_reg_dmabuf_mr").ok()?) }
}
