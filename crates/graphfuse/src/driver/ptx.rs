//! Reading a kernel's parameters from PTX, so that a wrong signature shows without a GPU.

/// `None` if the text has no such kernel, or spells it in a way that we do not follow.
pub(crate) fn parameter_sizes(text: &str, name: &str) -> Option<Vec<usize>> {
    let list = text.split(".entry").skip(1).find_map(|entry| {
        let rest = entry.trim_start().strip_prefix(name)?;
        Some(rest.trim_start().strip_prefix('(')?.split_once(')')?.0)
    })?;
    if list.contains('/') {
        return None;
    }
    let parameters = list.split(',').filter(|it| !it.trim().is_empty());
    parameters.map(size).collect()
}

/// Of `.param .u64 name` or `.param .align 8 .b8 name[24]`.
fn size(parameter: &str) -> Option<usize> {
    let bits = |word: &str| {
        let digits = word.strip_prefix('.')?.strip_prefix(['b', 'u', 's', 'f'])?;
        digits.parse::<usize>().ok()
    };
    let element = parameter.split_whitespace().find_map(bits)? / 8;
    match parameter.split_once('[') {
        Some((_, count)) => element.checked_mul(count.split_once(']')?.0.trim().parse().ok()?),
        None => Some(element),
    }
}
