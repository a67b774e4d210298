//! Reading a formula from its text, such as `a / (1 + exp(-a))`.
//!
//! The operators are C's, and `name = formula;` names a part. A choice that numbers decide is made at once,
//! and the branch that it drops need not make sense. Besides the [operations](Op) there are:
//!
//! | text | meaning |
//! |---|---|
//! | `r(x)` | `x`, rounded to the call's common dtype |
//! | `wide(x)`, `float32(x)`, `double(x)` | `x` in the type that the common dtype computes in, and in those two |
//! | `raw(a)` | an argument in its own type |
//! | `given(a)`, `number(a)` | whether an argument is not `None`, and whether it is a number |
//! | `float`, `bool`, `bits` | whether the common dtype is a float, whether it is bool, and its width |
//! | `lowest`, `highest`, `inf`, `nan`, `position` | the common dtype's finite range, and the element's place |

use crate::formula::Formula;
use crate::op::Op;
use crate::scalar::{DType, Scalar};

/// What a formula's `a`, `b` and so on stand for.
#[derive(Clone, Debug)]
pub struct Binding {
    /// Each in its own type. A number is a constant.
    pub arguments: Vec<Option<Formula>>,
    /// The dtype that the call promotes them to.
    pub common: DType,
}

/// `None` if it uses an argument that is missing, or an operation that its type lacks.
///
/// # Panics
/// If the text is no formula.
pub fn parse(text: &str, binding: &Binding) -> Option<Formula> {
    let mut parser = Parser {
        rest: text,
        binding,
        names: Vec::new(),
    };
    loop {
        let before = parser.rest;
        let name = parser.word();
        if name.is_empty() || parser.eat("==") || !parser.eat("=") {
            parser.rest = before;
            let formula = parser.choice();
            assert!(
                parser.rest.trim().is_empty(),
                "{text} goes on after its end"
            );
            return formula;
        }
        let part = parser.choice();
        parser.expect(";");
        parser.names.push((name, part));
    }
}

/// From the loosest to the tightest. The last field says whether the operands are swapped.
const LEVELS: [&[(&str, &str, bool)]; 5] = [
    &[("||", "||", false)],
    &[("&&", "&&", false)],
    &[
        ("==", "eq", false),
        ("!=", "ne", false),
        ("<=", "le", false),
        (">=", "le", true),
        ("<", "lt", false),
        (">", "lt", true),
    ],
    &[("+", "add", false), ("-", "sub", false)],
    &[
        ("*", "mul", false),
        ("/", "div", false),
        ("%", "rem", false),
    ],
];

struct Parser<'a> {
    rest: &'a str,
    binding: &'a Binding,
    names: Vec<(&'a str, Option<Formula>)>,
}

fn literal(value: impl Into<Scalar>) -> Option<Formula> {
    Some(Formula::literal(value))
}

fn apply(name: &str, arguments: Vec<Option<Formula>>) -> Option<Formula> {
    let op = Op::named(name).unwrap_or_else(|| panic!("there is no operation {name}"));
    Formula::apply(op, &arguments.into_iter().collect::<Option<Vec<_>>>()?)
}

fn choose(
    condition: Option<Formula>,
    then: Option<Formula>,
    otherwise: Option<Formula>,
) -> Option<Formula> {
    match condition.as_ref()?.value().map(Scalar::is_true) {
        Some(true) => then,
        Some(false) => otherwise,
        None => Some(Formula::select(&condition?, &then?, &otherwise?)),
    }
}

impl<'a> Parser<'a> {
    fn eat(&mut self, token: &str) -> bool {
        let rest = self.rest.trim_start().strip_prefix(token);
        self.rest = rest.unwrap_or(self.rest);
        rest.is_some()
    }

    fn expect(&mut self, token: &str) {
        assert!(self.eat(token), "{token} must come before {}", self.rest);
    }

    fn word(&mut self) -> &'a str {
        let text = self.rest.trim_start();
        let end = text.find(|c: char| !(c.is_alphanumeric() || c == '_' || c == '.'));
        let word;
        (word, self.rest) = text.split_at(end.unwrap_or(text.len()));
        word
    }

    fn choice(&mut self) -> Option<Formula> {
        let condition = self.binary(0);
        if !self.eat("?") {
            return condition;
        }
        let then = self.choice();
        self.expect(":");
        choose(condition, then, self.choice())
    }

    fn binary(&mut self, level: usize) -> Option<Formula> {
        let Some(operators) = LEVELS.get(level) else {
            return self.unary();
        };
        let mut left = self.binary(level + 1);
        while let Some(&(_, name, is_swapped)) = operators.iter().find(|it| self.eat(it.0)) {
            let right = self.binary(level + 1);
            let truth = || right.as_ref().map(|it| it.cast(DType::Bool));
            left = match name {
                "||" => choose(left, literal(true), truth()),
                "&&" => choose(left, truth(), literal(false)),
                _ => apply(
                    name,
                    if is_swapped {
                        vec![right, left]
                    } else {
                        vec![left, right]
                    },
                ),
            };
        }
        left
    }

    fn unary(&mut self) -> Option<Formula> {
        if self.eat("-") {
            return apply("neg", vec![self.unary()]);
        }
        if self.eat("!") {
            return choose(self.unary(), literal(false), literal(true));
        }
        if self.eat("(") {
            let inner = self.choice();
            self.expect(")");
            return inner;
        }
        let word = self.word();
        match self.eat("(") {
            true => self.call(word),
            false => self.name(word),
        }
    }

    fn argument(&self, name: &str) -> Option<&'a Formula> {
        assert!(name.len() == 1, "there is no name {name:?}");
        self.binding
            .arguments
            .get(usize::from(name.as_bytes()[0] - b'a'))?
            .as_ref()
    }

    fn call(&mut self, function: &str) -> Option<Formula> {
        if ["raw", "given", "number"].contains(&function) {
            let name = self.word();
            let argument = self.argument(name);
            self.expect(")");
            return match function {
                "raw" => argument.cloned(),
                "given" => literal(argument.is_some()),
                _ => literal(argument.is_some_and(|it| it.value().is_some())),
            };
        }
        let mut arguments = vec![self.choice()];
        while self.eat(",") {
            arguments.push(self.choice());
        }
        self.expect(")");
        let to = match function {
            "r" => self.binding.common,
            "wide" => self.binding.common.computed_in(),
            "float16" | "bfloat16" | "float32" => DType::named(function)?,
            "double" => DType::F64,
            _ => return apply(function, arguments),
        };
        Some(arguments.pop()??.cast(to))
    }

    fn name(&self, word: &str) -> Option<Formula> {
        let common = self.binding.common;
        if let Some((_, part)) = self.names.iter().rfind(|it| it.0 == word) {
            return part.clone();
        }
        let highest = match common {
            DType::F16 => half::f16::MAX.into(),
            DType::BF16 => half::bf16::MAX.into(),
            DType::F32 => f32::MAX.into(),
            _ => f64::MAX,
        };
        match word {
            "float" => literal(common.is_float()),
            "bool" => literal(common == DType::Bool),
            "bits" => literal(8 * i64::from(common.size())),
            "lowest" => literal(-highest),
            "highest" => literal(highest),
            "position" => Some(Formula::position(1, None)),
            _ => {
                if let Ok(number) = word.parse::<f64>() {
                    return literal(number);
                }
                let argument = self.argument(word)?;
                Some(match argument.dtype {
                    _ if argument.value().is_some() => argument.cast(common.computed_in()),
                    // PyTorch reads any byte but 0 as true.
                    DType::Bool if common == DType::Bool => argument.cast(DType::I32).cast(common),
                    _ => argument.cast(common),
                })
            }
        }
    }
}
