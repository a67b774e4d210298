use super::*;

const KERNEL: &str = r#"extern "C" __global__ void store(int *out) { *out = VALUE; }"#;

#[test]
fn a_missing_library_says_how_to_get_it() {
    let error = Api::open(&["no-such-nvrtc".into()]).err().unwrap();
    assert!(matches!(error, Error::Absent(_)), "{error}");
    assert!(error.to_string().contains("GRAPHFUSE_NVRTC"), "{error}");
}

#[test]
#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn another_library_is_refused() {
    let error = Api::open(&["libm.so.6".into()]).err().unwrap().to_string();
    assert!(error.contains("libm.so.6 is some other library"), "{error}");
}

#[test]
fn a_nul_is_refused_with_its_place() {
    let error = compile("int\0 x;", "a.cu", &[]).unwrap_err();
    assert!(matches!(error, Error::Nul("the source", 3)), "{error}");
}

#[test]
#[ignore = "needs NVRTC: run scripts/check-cuda-h"]
fn options_reach_the_ptx() {
    let ptx = compile(KERNEL, "store.cu", &["-DVALUE=4711", "-arch=compute_80"]).unwrap();
    for part in [".target sm_80", ".entry store(", "4711"] {
        assert!(ptx.contains(part), "no {part} in {ptx}");
    }
    assert!(!ptx.contains('\0'));
    assert!(
        ptx.contains(&format!("release {}", version().unwrap())),
        "{ptx}"
    );
}

#[test]
#[ignore = "needs NVRTC: run scripts/check-cuda-h"]
fn a_cubin_needs_a_real_architecture() {
    let cubin = |arch| compile_cubin(KERNEL, "store.cu", &["-DVALUE=1", arch]);
    assert!(cubin("-arch=sm_90").unwrap().starts_with(b"\x7fELF"));
    let error = cubin("-arch=compute_90").unwrap_err();
    assert!(
        matches!(
            error,
            Error::NoOutput {
                wanted: "cubin",
                ..
            }
        ),
        "{error}"
    );
}

#[test]
#[ignore = "needs NVRTC: run scripts/check-cuda-h"]
fn link_time_code_is_not_passed_off_as_ptx() {
    let error = compile(KERNEL, "store.cu", &["-DVALUE=1", "-dlto"]).unwrap_err();
    assert!(
        matches!(error, Error::NoOutput { wanted: "PTX", .. }),
        "{error}"
    );
}

#[test]
#[ignore = "needs NVRTC: run scripts/check-cuda-h"]
fn a_failure_carries_the_log() {
    let error = compile(KERNEL, "store.cu", &[]).unwrap_err().to_string();
    for part in [
        "NVRTC_ERROR_COMPILATION",
        "store.cu(1)",
        "\"VALUE\" is undefined",
    ] {
        assert!(error.contains(part), "no {part} in {error}");
    }
    let error = compile(KERNEL, "store.cu", &["--fastest"])
        .unwrap_err()
        .to_string();
    assert!(error.contains("--fastest"), "{error}");
}
