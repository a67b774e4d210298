//! Running out of host memory as an error. Left to itself, Rust aborts the process.

/// The host cannot allocate this many bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the host cannot allocate {0} more bytes")]
pub struct NoRoom(pub usize);

/// Sees that `count` values of `T` can be allocated now. A step whose lists grow with its input asks
/// first, for all of them, since sorts and iterators have no way to fail.
#[inline]
pub fn ensure<T>(count: usize) -> Result<(), NoRoom> {
    let bytes = count.saturating_mul(size_of::<T>());
    if bytes < 1 << 20 {
        return Ok(());
    }
    let mut trial = Vec::<u8>::new();
    trial.try_reserve_exact(bytes).map_err(|_| NoRoom(bytes))?;
    // The compiler may assume that an allocation which nothing uses succeeds.
    std::hint::black_box(trial);
    Ok(())
}

/// [`Vec::reserve`], with an error in place of an abort.
#[inline]
pub fn reserve<T>(list: &mut Vec<T>, more: usize) -> Result<(), NoRoom> {
    (list.try_reserve(more))
        .map_err(|_| NoRoom(more.max(list.len()).saturating_mul(size_of::<T>())))
}
