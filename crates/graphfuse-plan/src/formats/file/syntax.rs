//! The plan file as it is written.

use std::borrow::Cow;
use std::collections::HashSet;
use std::fmt;
use std::marker::PhantomData;
use std::path::PathBuf;

use serde::Deserialize;
use serde::de::{self, Deserializer, MapAccess, Visitor, value::MapAccessDeserializer};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct File<'a> {
    #[serde(default, rename = "version", deserialize_with = "version")]
    _version: (),
    pub buffers: Buffers,
    #[serde(borrow)]
    pub nodes: Vec<Object<Node<'a>>>,
}

#[derive(Deserialize)]
pub struct Outline {
    pub nodes: Vec<de::IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Buffer {
    pub bytes: Count,
    pub from: Option<PathBuf>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Node<'a> {
    pub name: Option<String>,
    #[serde(borrow)]
    pub memset: Option<Object<Memset<'a>>>,
    #[serde(borrow)]
    pub memcpy: Option<Object<Memcpy<'a>>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Memset<'a> {
    #[serde(borrow)]
    pub dst: Cow<'a, str>,
    #[serde(default)]
    pub offset: Count,
    pub pitch: Option<Count>,
    #[serde(default, deserialize_with = "value")]
    pub value: u64,
    #[serde(default = "one", alias = "elementSize")]
    pub element_size: Count,
    pub width: Count,
    #[serde(default = "one")]
    pub height: Count,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Memcpy<'a> {
    #[serde(borrow)]
    pub dst: Cow<'a, str>,
    #[serde(default)]
    pub dst_offset: Count,
    pub dst_pitch: Option<Count>,
    #[serde(borrow)]
    pub src: Cow<'a, str>,
    #[serde(default)]
    pub src_offset: Count,
    pub src_pitch: Option<Count>,
    pub width: Count,
    #[serde(default = "one")]
    pub height: Count,
}

/// A size, offset or count. Scripts that divide write `4096.0`, which means the same as `4096`.
#[derive(Clone, Copy, Default)]
pub struct Count(pub u64);

fn one() -> Count {
    Count(1)
}

impl<'de> Deserialize<'de> for Count {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(Whole { floats: true }).map(Self)
    }
}

/// A fill's value. Here `1.0` could mean the integer or the float's bits, so it is refused.
fn value<'de, D: Deserializer<'de>>(input: D) -> Result<u64, D::Error> {
    input.deserialize_any(Whole { floats: false })
}

fn version<'de, D: Deserializer<'de>>(input: D) -> Result<(), D::Error> {
    match Count::deserialize(input)?.0 {
        1 => Ok(()),
        other => Err(de::Error::custom(format_args!(
            "this graphfuse reads version 1, but the plan is version {other}"
        ))),
    }
}

struct Whole {
    floats: bool,
}

impl Visitor<'_> for Whole {
    type Value = u64;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.floats {
            "a whole number from 0 to 2^64 - 1, without quotes"
        } else {
            "the element's bits as an unsigned decimal integer (255 for the byte -1, 1065353216 for the float 1.0)"
        })
    }

    fn visit_u64<E>(self, number: u64) -> Result<u64, E> {
        Ok(number)
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<u64, E> {
        // Past 2^53 a float may not be the number that was typed.
        if self.floats && number.fract() == 0.0 && (0.0..(1u64 << 53) as f64).contains(&number) {
            return Ok(number as u64);
        }
        Err(E::invalid_type(de::Unexpected::Float(number), &self))
    }
}

/// A struct from a JSON object alone: serde would also fill one from an array, by position.
pub struct Object<T>(pub T);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Object<T> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        struct Fields<T>(PhantomData<T>);
        impl<'de, T: Deserialize<'de>> Visitor<'de> for Fields<T> {
            type Value = T;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an object, in braces")
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<T, A::Error> {
                T::deserialize(MapAccessDeserializer::new(map))
            }
        }
        input.deserialize_map(Fields(PhantomData)).map(Self)
    }
}

/// The buffers in the order written. A map would let a repeated name replace the first.
pub struct Buffers(pub Vec<(String, Buffer)>);

impl<'de> Deserialize<'de> for Buffers {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_map(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Buffers {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object from names to buffers")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        let mut names = HashSet::new();
        while let Some(name) = map.next_key::<String>()? {
            if !names.insert(name.clone()) {
                return Err(de::Error::custom(format_args!("duplicate buffer {name:?}")));
            }
            self.0.push((name, map.next_value::<Object<Buffer>>()?.0));
        }
        Ok(self)
    }
}
