//! A table in device memory, beside a batch of the same entries that the host prepared.

use graphfuse::Device;

use super::host::spaced_fills;
use super::sheet::Sheet;
use super::timer::{contender, race};
use crate::Failure;

pub fn measure(device: &Device, sheet: &mut Sheet) -> Result<(), Failure> {
    for (count, bytes) in [
        (16, 4096),
        (1024, 4096),
        (256, 32 << 10),
        (16_384, 256),
        (65_536, 256),
        (512, 1 << 20),
    ] {
        let pool = device.alloc::<u8>(2 * count * bytes)?;
        let mut fills = spaced_fills(pool.address(), count, bytes);
        fastrand::Rng::with_seed(1).shuffle(&mut fills);
        let (entries, used) = (device.upload(&fills)?, device.upload(&[count as u32])?);
        let table = || device.table(&entries, &used).write(&pool);
        let (mut ordered, mut unordered, mut batch) = (
            table().build()?,
            table().unordered().build()?,
            device.batch(&fills)?,
        );
        let [ordered, unordered, batch] = race(
            &device.stream()?,
            [
                contender(|stream| ordered.replay_on(stream)),
                contender(|stream| unordered.replay_on(stream)),
                contender(|stream| batch.replay_on(stream)),
            ],
        )?;
        sheet.add(
            &format!("table-{count}x{bytes}B"),
            &[
                ("table_us", 2, ordered),
                ("unordered_us", 2, unordered),
                ("batch_us", 2, batch),
                (
                    "speedup",
                    2,
                    batch.zip(ordered).map(|(batch, table)| batch / table),
                ),
            ],
        )?;
    }
    Ok(())
}
