use std::process::Command;

use crate::*;

/// Builds `mock.c` and opens it as the driver.
fn mock(version: u32, init: CUresult, flags: &[&str]) -> Result<Driver, Error> {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("mock.so");
    let status = Command::new("cc")
        .args([
            "-shared",
            "-fPIC",
            concat!(env!("CARGO_MANIFEST_DIR"), "/src/driver/mock.c"),
        ])
        .args([format!("-DVERSION={version}"), format!("-DINIT={}", init.0)])
        .args(flags)
        .arg("-o")
        .arg(&file)
        .status();
    assert!(status.unwrap().success());
    // SAFETY: the mock's functions have the driver's signatures.
    unsafe { Driver::open(file.as_os_str()) }
}

#[test]
fn a_call_reaches_the_versioned_symbol() {
    let driver = mock(13010, CUDA_SUCCESS, &[]).unwrap();
    assert_eq!(driver.version(), Version::new(13, 1));
    let mut address = 0;
    // SAFETY: the pointer is valid.
    unsafe { driver.cuMemAlloc(&mut address, 16) }.unwrap();
    assert_eq!(address, 0x70_0000_0010);
}

#[test]
fn a_failed_call_speaks_in_the_drivers_words() {
    let driver = mock(12030, CUDA_SUCCESS, &[]).unwrap();
    // SAFETY: the pointer is valid, and the mock follows no handle.
    let [full, busy, unknown] = unsafe {
        [
            driver.cuMemAlloc(&mut 0, 1 << 20),
            driver.cuStreamQuery(CU_STREAM_LEGACY),
            driver.cuStreamQuery(CUstream::NULL),
        ]
    }
    .map(Result::unwrap_err);
    assert_eq!(full.code(), Some(CUDA_ERROR_OUT_OF_MEMORY));
    assert_eq!(full.needed_version(), None);
    assert_eq!(
        full.to_string(),
        "cuMemAlloc failed with MOCK_FULL: the mock is full"
    );
    assert_eq!(
        busy.to_string(),
        "cuStreamQuery failed with CUDA_ERROR_NOT_READY"
    );
    assert_eq!(
        unknown.to_string(),
        "cuStreamQuery failed with CUresult(12345)"
    );
}

#[test]
fn a_missing_entry_point_names_the_version() {
    let driver = mock(12030, CUDA_SUCCESS, &[]).unwrap();
    // SAFETY: the mock lacks this function, so nothing is called.
    let error =
        unsafe { driver.cuFuncGetParamInfo(CUfunction::NULL, 0, &mut 0, &mut 0) }.unwrap_err();
    assert_eq!(error.code(), None);
    assert_eq!(error.needed_version(), Some(Version::new(12, 4)));
    assert_eq!(
        error.to_string(),
        "cuFuncGetParamInfo needs a driver for CUDA 12.4 or newer, and this one, for CUDA 12.3, lacks it\n\
         help: update the NVIDIA driver"
    );
}

#[test]
fn each_reason_for_no_gpu_is_explained() {
    let explains = |outcome: Result<Driver, Error>, words: &str, code| {
        let error = outcome.unwrap_err();
        let text = error.to_string();
        assert!(text.contains(words), "{text}");
        assert_eq!(text.matches("\nhelp: ").count(), 1, "{text}");
        assert_eq!(error.code(), code);
    };
    // SAFETY: there is no such library.
    let absent = unsafe { Driver::open("no-such-driver".as_ref()) };
    explains(absent, "no NVIDIA driver was found", None);
    explains(
        mock(12020, CUDA_SUCCESS, &[]),
        "supports CUDA 12.2, and 12.3 is needed",
        None,
    );
    let foreign = mock(12030, CUDA_SUCCESS, &["-DcuDriverGetVersion=other"]);
    explains(foreign, "is not the NVIDIA driver", None);
    for (code, words) in [
        (CUDA_ERROR_NO_DEVICE, "sees no GPU"),
        (CUDA_ERROR_STUB_LIBRARY, "stub was loaded"),
        (CUDA_ERROR_SYSTEM_DRIVER_MISMATCH, "different versions"),
        (CUDA_ERROR_OUT_OF_MEMORY, "cuInit failed with MOCK_FULL"),
    ] {
        explains(mock(12030, code, &[]), words, Some(code));
    }
}
