//! Gives the shared library its versioned name.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libsluicefs.so.0");
    // The client's threads may outlive a `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
