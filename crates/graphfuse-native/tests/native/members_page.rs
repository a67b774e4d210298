//! `docs/lwjgl-members.md` leaves out no member, and names a test that uses each row's Rust form.

use std::collections::BTreeSet;
use std::fs;

/// The members of LWJGL 3.3's struct class, inherited ones included, by how many overloads they
/// have. `T` is the constructor.
const STRUCT: [(usize, &str); 5] = [
    (
        1,
        "SIZEOF ALIGNOF DST PITCH VALUE ELEMENTSIZE WIDTH HEIGHT container DEFAULT_ALIGN_AS \
         DEFAULT_PACK_ALIGNMENT sizeof clear free isNull __checkContainer __checkMalloc __create",
    ),
    (
        2,
        "T dst pitch value elementSize width height ndst npitch nvalue nelementSize nwidth nheight \
         set createSafe validate __getContainer __padding __struct __union",
    ),
    (3, "__array __member"),
    (4, "malloc calloc mallocStack callocStack"),
    (5, "create"),
];

/// The same for its `Buffer`.
const BUFFER: [(usize, &str); 4] = [
    (
        1,
        "ELEMENT_FACTORY getElementFactory self sizeof forEach iterator spliterator stream \
         parallelStream address0 free capacity mark reset clear flip rewind remaining hasRemaining \
         duplicate compact toString",
    ),
    (
        2,
        "dst pitch value elementSize width height apply address position limit slice",
    ),
    (3, "Buffer put"),
    (4, "get"),
];

fn read(path: &str) -> String {
    fs::read_to_string(format!("{}/{path}", env!("CARGO_MANIFEST_DIR"))).expect(path)
}

fn page() -> String {
    read("../../docs/lwjgl-members.md")
}

/// The Java, Rust and test cells of each row.
fn rows(text: &str) -> impl Iterator<Item = [&str; 3]> {
    let is_row = |line: &&str| line.starts_with("| ") && !line.starts_with("| Java |");
    text.lines().filter(is_row).map(|line| {
        let cells: Vec<_> = line.split('|').collect();
        assert_eq!(cells.len(), 6, "{line}");
        [cells[1], cells[2], cells[4]]
    })
}

fn code_spans(cell: &str) -> impl Iterator<Item = &str> {
    cell.split('`').skip(1).step_by(2)
}

fn is_word(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

/// The text of the test `module::name`.
fn test_source(path: &str) -> String {
    let (module, name) = path.split_once("::").expect(path);
    let source = read(&format!("tests/native/{module}.rs"));
    let (_, rest) = source
        .split_once(&format!("#[test]\nfn {name}()"))
        .unwrap_or_else(|| panic!("there is no test {path}"));
    rest.split("\n}\n").next().unwrap().to_owned()
}

#[test]
fn every_member_has_a_row() {
    let page = page();
    for (heading, members) in [("The struct", &STRUCT[..]), ("The buffer", &BUFFER)] {
        let mut sections = page.split("\n## ");
        let section = sections.find(|text| text.starts_with(heading)).unwrap();
        let signatures: BTreeSet<_> = rows(section)
            .flat_map(|[java, ..]| code_spans(java))
            .map(|signature| signature.trim_start_matches("new "))
            .collect();
        for &(overloads, names) in members {
            for name in names.split(' ') {
                let named = |signature: &&&str| signature.split('(').next() == Some(name);
                let found = signatures.iter().filter(named).count();
                assert_eq!(found, overloads, "overloads of {name} under {heading:?}");
            }
        }
    }
}

#[test]
fn every_row_has_a_test_that_uses_it() {
    for [java, rust, tests] in rows(&page()) {
        let source: String = code_spans(tests).map(test_source).collect();
        assert!(!source.is_empty(), "no test for {java}");
        let words: BTreeSet<_> = source.split(|c| !is_word(c)).collect();

        // A member is a word after `.` or `::`.
        let after_separators = code_spans(rust).flat_map(|code| code.split(['.', ':']).skip(1));
        for member in after_separators.filter_map(|text| text.split(|c| !is_word(c)).next()) {
            assert!(words.contains(member), "{tests} does not use `{member}`");
        }
    }
}
