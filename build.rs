fn main() {
    // Macros read these folders, and cargo does not see a file added to one.
    println!("cargo:rerun-if-changed=policies/connectors");
    println!("cargo:rerun-if-changed=src/store/migrations");
    println!("cargo:rerun-if-changed=src/admin/console/assets");
}
