//! Reading a text file of bounded size.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

/// The largest plan file or dump that is read: about four million nodes.
pub const MAX_FILE_BYTES: u64 = 512 << 20;

/// Reads a file as UTF-8, or as whatever its byte-order mark says.
pub fn read(path: &Path) -> io::Result<String> {
    let too_large = || {
        io::Error::other(format!(
            "the file is larger than the limit of {} MiB\nhelp: split it into several",
            MAX_FILE_BYTES >> 20
        ))
    };
    let file = File::open(path)?;
    if file.metadata()?.len() > MAX_FILE_BYTES {
        return Err(too_large());
    }
    // A pipe reports no length.
    let mut bytes = Vec::new();
    if file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_FILE_BYTES {
        return Err(too_large());
    }
    let bytes = match String::from_utf8(bytes) {
        Ok(text) if !text.starts_with('\u{feff}') => return Ok(text),
        Ok(text) => text.into_bytes(),
        Err(error) => error.into_bytes(),
    };
    let (text, encoding, malformed) = encoding_rs::UTF_8.decode(&bytes);
    if malformed {
        let line = text
            .split('\u{fffd}')
            .next()
            .map_or(0, |before| before.matches('\n').count())
            + 1;
        return Err(io::Error::other(format!(
            "line {line} is not valid {} text\nhelp: save the file as UTF-8",
            encoding.name()
        )));
    }
    Ok(text.into_owned())
}
