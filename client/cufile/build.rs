//! Gives the library the name of NVIDIA's, so that once it is preloaded, programs that link that
//! and programs that `dlopen` it both get this one.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcufile.so.0");
    // The client's threads may outlive a `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
