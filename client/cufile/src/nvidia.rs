//! Finding NVIDIA's library, whose name this one has taken, and calling it.

use std::cell::Cell;
use std::env;
use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_uint, c_void};
use std::io::Write;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::ptr::{self, NonNull};
use std::sync::OnceLock;

const NAME: &str = "libcufile.so.0";
const VARIABLE: &str = "SLUICEFS_NVIDIA_CUFILE";

thread_local! {
    static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// Calls NVIDIA's function of that name, or gives `None` if there is none. The caller is `unsafe`,
/// and promises the types.
macro_rules! nvidia {
    ($name:ident($($argument:expr => $type:ty),*) -> $result:ty) => {
        $crate::nvidia::with_function(concat!(stringify!($name), "\0"), |function| {
            let function: unsafe extern "C" fn($($type),*) -> $result = std::mem::transmute(function);
            function($($argument),*)
        })
    };
}
pub(crate) use nvidia;

/// Only this library has it.
#[unsafe(no_mangle)]
pub static SLUICEFS_CUFILE: u8 = 1;

/// NVIDIA's library calls some of its own exports, and so reaches ours. Those must pass unchanged.
pub fn is_caller() -> bool {
    IS_INSIDE.get()
}

pub fn with_function<T>(name: &str, call: impl FnOnce(NonNull<c_void>) -> T) -> Option<T> {
    static LIBRARY: OnceLock<Option<usize>> = OnceLock::new();
    let library = ptr::with_exposed_provenance_mut((*LIBRARY.get_or_init(open))?);
    // SAFETY: the library is never closed, and the name ends in a NUL.
    let function = NonNull::new(unsafe { libc::dlsym(library, name.as_ptr().cast()) })?;
    let was_inside = IS_INSIDE.replace(true);
    let result = call(function);
    IS_INSIDE.set(was_inside);
    Some(result)
}

/// A program that was not written for us can show our reasons nowhere else.
pub fn notice(message: impl std::fmt::Display) {
    let _ = writeln!(
        std::io::stderr(),
        "sluicefs: {}",
        message.to_string().replace(char::is_control, " ")
    );
}

pub fn notice_absence() {
    notice(format_args!("only NVIDIA's {NAME} can serve this file; set {VARIABLE} to its path"));
}

fn open() -> Option<usize> {
    let candidates = match env::var_os(VARIABLE).filter(|path| !path.is_empty()) {
        Some(path) => vec![path.into()],
        // By its other name the loader finds it in its cache.
        None => folders().iter().map(|it| it.join(NAME)).chain(["libcufile.so".into()]).collect(),
    };
    candidates.into_iter().find_map(|path: PathBuf| {
        let path = CString::new(path.into_os_string().into_vec()).ok()?;
        // SAFETY: the program meant to load it. It is never closed.
        unsafe {
            let library = NonNull::new(libc::dlopen(path.as_ptr(), libc::RTLD_NOW))?.as_ptr();
            let is_ours = !libc::dlsym(library, c"SLUICEFS_CUFILE".as_ptr()).is_null();
            (!is_ours).then(|| library.expose_provenance())
        }
    })
}

/// Where the program would have found it: beside the CUDA libraries that it has loaded, as in
/// Python's packages, on its search path, or in a toolkit.
fn folders() -> Vec<PathBuf> {
    unsafe extern "C" fn note(info: *mut libc::dl_phdr_info, _: usize, all: *mut c_void) -> c_int {
        // SAFETY: the loader gives a name, and `all` is the vector below.
        let (name, all) = unsafe { (path_of((*info).dlpi_name), &mut *all.cast::<Vec<PathBuf>>()) };
        let file = name.file_name().unwrap_or_default().as_bytes();
        if let Some(folder) = name
            .parent()
            .filter(|_| file.starts_with(b"libcufile.") || file.starts_with(b"libcudart"))
        {
            all.extend([folder.into(), folder.join("../../cufile/lib")]);
        }
        0
    }
    let mut all = Vec::<PathBuf>::new();
    // SAFETY: `note` uses the pointer only during the call.
    unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut all).cast()) };
    all.extend(search_path());
    let toolkits = env::var_os("CUDA_HOME").into_iter().chain(["/usr/local/cuda".into()]);
    all.extend(toolkits.map(|toolkit| Path::new(&toolkit).join("lib64")));
    all
}

/// # Safety
/// It is a string.
unsafe fn path_of(name: *const c_char) -> PathBuf {
    // SAFETY: the caller's promise.
    OsStr::from_bytes(unsafe { CStr::from_ptr(name) }.to_bytes()).into()
}

/// The program's run path, `LD_LIBRARY_PATH` and the system's folders.
fn search_path() -> Vec<PathBuf> {
    /// `Dl_serinfo`, which `count` of `Dl_serpath` follow.
    #[repr(C)]
    #[derive(Clone, Copy, Default)]
    struct Head {
        bytes: usize,
        count: c_uint,
    }
    let mut head = [Head::default(); 2];
    // SAFETY: the second call gets the room that the first asks for, and fills in that many entries.
    unsafe {
        let program = libc::dlopen(ptr::null(), libc::RTLD_LAZY);
        if libc::dlinfo(program, libc::RTLD_DI_SERINFOSIZE, head.as_mut_ptr().cast()) != 0 {
            return Vec::new();
        }
        let mut whole = vec![head[0]; head[0].bytes.div_ceil(size_of::<Head>()) + 1];
        if libc::dlinfo(program, libc::RTLD_DI_SERINFO, whole.as_mut_ptr().cast()) != 0 {
            return Vec::new();
        }
        let entries = whole.as_ptr().add(1).cast::<[*const c_char; 2]>();
        (0..whole[0].count as usize).map(|at| path_of((*entries.add(at))[0])).collect()
    }
}
