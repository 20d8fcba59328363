fn main() {
    // Once it is preloaded, dlopen("libcuda.so") finds it by this name.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libcuda.so");
    println!("cargo::rerun-if-changed=build.rs");
}
