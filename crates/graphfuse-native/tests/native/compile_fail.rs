//! Misuse that must not compile. `TRYBUILD=overwrite` records the compiler's messages again.

#[test]
fn misuse_does_not_compile() {
    trybuild::TestCases::new().compile_fail("tests/compile_fail/*.rs");
}
