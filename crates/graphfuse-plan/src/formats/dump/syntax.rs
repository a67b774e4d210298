//! DOT's grammar, as far as a dump uses it, also after Graphviz has written the dump out again.

use std::borrow::Cow;

use super::{DumpError, FOREIGN};

pub(super) enum File<'a> {
    /// The driver's.
    Dump(Vec<Cluster<'a>>),
    /// What `to_dot` writes: all its statements, and the names of the subgraphs that they stood in.
    Drawing(Cluster<'a>, Vec<&'a str>),
}

/// One `subgraph cluster_N`, which is one CUDA graph.
#[derive(Default)]
pub(super) struct Cluster<'a> {
    /// The `N`. Other nodes refer to this graph as `graph_N`.
    pub number: &'a str,
    pub line: usize,
    pub nodes: Vec<NodeText<'a>>,
    pub edges: Vec<EdgeText<'a>>,
}

/// A node's statement. The label still has its escapes.
pub(super) struct NodeText<'a> {
    pub id: &'a str,
    pub shape: &'a str,
    pub label: &'a str,
    /// Only a drawing of graphfuse's has these.
    pub facts: &'a str,
    pub line: usize,
}

pub(super) struct EdgeText<'a> {
    pub ends: [&'a str; 2],
    pub label: &'a str,
    pub line: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Token<'a> {
    Word(&'a str),
    Arrow,
    Mark(char),
    End,
}

const START: &str = "a driver's dump starts with `digraph`, and a plan file with `{`";
const CUT_OFF: &str = "the dump was cut off, or a quote or brace was lost; write or copy it again";

struct Parser<'a> {
    rest: &'a str,
    /// The line on which `rest` starts.
    rest_line: usize,
    token: Token<'a>,
    /// The line on which `token` starts.
    line: usize,
}

pub(super) fn parse(text: &str) -> Result<File<'_>, DumpError> {
    let mut parser = Parser {
        rest: text,
        rest_line: 1,
        token: Token::End,
        line: 1,
    };
    parser.advance()?;
    if parser.token == Token::End {
        return Err(DumpError::new(1, "the file is empty", START));
    }
    if !parser.eat(Token::Word("digraph"))? {
        let mut error = parser.unexpected("`digraph`");
        if error.help == FOREIGN {
            error.help = START;
        }
        return Err(error);
    }
    let is_drawing = parser.token == Token::Word("graphfuse");
    if matches!(parser.token, Token::Word(_)) {
        parser.advance()?;
    }
    parser.expect(Token::Mark('{'), "`{`")?;

    let file = match is_drawing {
        true => parser.drawing()?,
        false => parser.dump()?,
    };
    if parser.token != Token::End {
        let help = "a file holds one dump and nothing else; put each dump in a file of its own";
        let problem = "there is more text after the graph's closing brace";
        return Err(DumpError::new(parser.line, problem, help));
    }
    Ok(file)
}

impl<'a> Parser<'a> {
    fn dump(&mut self) -> Result<File<'a>, DumpError> {
        let mut clusters = Vec::new();
        while !self.eat(Token::Mark('}'))? {
            if self.eat(Token::Word("subgraph"))? {
                clusters.push(self.cluster()?);
            } else {
                self.statement(None)?;
            }
        }
        Ok(File::Dump(clusters))
    }

    fn drawing(&mut self) -> Result<File<'a>, DumpError> {
        let (mut all, mut subgraphs, mut open) = (Cluster::default(), Vec::new(), 1);
        while open > 0 {
            if self.eat(Token::Mark('}'))? {
                open -= 1;
            } else if self.eat(Token::Word("subgraph"))? {
                subgraphs.push(self.word("a name")?);
                self.expect(Token::Mark('{'), "`{`")?;
                open += 1;
            } else {
                self.statement(Some(&mut all))?;
            }
        }
        Ok(File::Drawing(all, subgraphs))
    }

    fn cluster(&mut self) -> Result<Cluster<'a>, DumpError> {
        let number = match self.token {
            Token::Word(name) => name.strip_prefix("cluster_"),
            _ => None,
        };
        let mut cluster = Cluster {
            number: number.ok_or_else(|| self.unexpected("a name such as `cluster_1`"))?,
            line: self.line,
            nodes: Vec::new(),
            edges: Vec::new(),
        };
        self.advance()?;
        self.expect(Token::Mark('{'), "`{`")?;
        // HIP imitates the format, but for the space here. Its fields differ under the same names.
        if (self.rest.strip_prefix("=\"graph_")).is_some_and(|rest| {
            (rest.trim_start_matches(|c: char| c.is_ascii_digit())).starts_with("\"graph[")
        }) {
            let problem = "this is a dump of HIP's, from hipGraphDebugDotPrint";
            let help = "graphfuse reads only CUDA's graphs; capture the program on an NVIDIA GPU";
            return Err(DumpError::new(self.line, problem, help));
        }
        while !self.eat(Token::Mark('}'))? {
            self.statement(Some(&mut cluster))?;
        }
        Ok(cluster)
    }

    fn statement(&mut self, cluster: Option<&mut Cluster<'a>>) -> Result<(), DumpError> {
        if self.eat(Token::Mark(';'))? {
            return Ok(());
        }
        let line = self.line;
        let mut id = self.word("a node or an edge")?;
        if self.eat(Token::Mark('='))? {
            return self.word("a value").map(drop);
        }
        if matches!(id, "graph" | "node" | "edge") {
            return self.attributes().map(drop);
        }
        if self.token == Token::End {
            return Err(self.unexpected("the rest of the statement"));
        }
        let Some(cluster) = cluster else {
            let problem = format!("{} lies outside every `subgraph cluster_N`", quote(id));
            return Err(DumpError::new(line, problem, FOREIGN));
        };
        if self.token != Token::Arrow {
            let [shape, label, facts] = self.attributes()?;
            cluster.nodes.push(NodeText {
                id,
                shape,
                label,
                facts,
                line,
            });
            return Ok(());
        }
        let first = cluster.edges.len();
        while self.eat(Token::Arrow)? {
            let to = self.word("a node")?;
            let (ends, label) = ([id, to], "");
            cluster.edges.push(EdgeText { ends, label, line });
            id = to;
        }
        let [_, label, _] = self.attributes()?;
        (cluster.edges[first..].iter_mut()).for_each(|edge| edge.label = label);
        Ok(())
    }

    /// Reads any `[key=value …]` lists, and gives the shape, the label and the facts.
    fn attributes(&mut self) -> Result<[&'a str; 3], DumpError> {
        let [mut shape, mut label, mut facts] = [""; 3];
        while self.eat(Token::Mark('['))? {
            while !self.eat(Token::Mark(']'))? {
                let key = self.word("an attribute or `]`")?;
                self.expect(Token::Mark('='), "`=`")?;
                let value = self.word("a value")?;
                match key {
                    "shape" => shape = value,
                    "label" => label = value,
                    "facts" => facts = value,
                    _ => {}
                }
                if matches!(self.token, Token::Mark(',' | ';')) {
                    self.advance()?;
                }
            }
        }
        Ok([shape, label, facts])
    }

    fn word(&mut self, wanted: &str) -> Result<&'a str, DumpError> {
        let Token::Word(word) = self.token else {
            return Err(self.unexpected(wanted));
        };
        self.advance()?;
        Ok(word)
    }

    fn eat(&mut self, token: Token<'_>) -> Result<bool, DumpError> {
        let found = self.token == token;
        if found {
            self.advance()?;
        }
        Ok(found)
    }

    fn expect(&mut self, token: Token<'_>, wanted: &str) -> Result<(), DumpError> {
        match self.eat(token)? {
            true => Ok(()),
            false => Err(self.unexpected(wanted)),
        }
    }

    fn unexpected(&self, wanted: &str) -> DumpError {
        let (found, help) = match self.token {
            Token::End => ("the end of the file".to_owned(), CUT_OFF),
            Token::Mark('\0') => ("a zero byte".to_owned(), "save the dump as UTF-8 text"),
            Token::Mark(mark @ ('“' | '”')) => {
                (format!("{mark:?}"), "DOT needs straight quotes")
            }
            Token::Word(word) => (quote(word), FOREIGN),
            Token::Arrow => ("`->`".to_owned(), FOREIGN),
            Token::Mark(mark) => (format!("{mark:?}"), FOREIGN),
        };
        let help = if self.rest.is_empty() { CUT_OFF } else { help };
        DumpError::new(self.line, format!("expected {wanted}, found {found}"), help)
    }

    fn take(&mut self, bytes: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(bytes);
        self.rest = rest;
        self.rest_line += taken.bytes().filter(|&byte| byte == b'\n').count();
        taken
    }

    fn skip_space_and_comments(&mut self) {
        loop {
            self.take(self.rest.len() - self.rest.trim_start().len());
            let end = match self.rest.as_bytes() {
                [b'#', ..] | [b'/', b'/', ..] => self.rest.find(['\n', '\r']),
                [b'/', b'*', ..] => self.rest[2..].find("*/").map(|at| at + 4),
                _ => return,
            };
            self.take(end.unwrap_or(self.rest.len()));
        }
    }

    fn advance(&mut self) -> Result<(), DumpError> {
        let last_line = self.rest_line;
        self.skip_space_and_comments();
        self.line = self.rest_line;
        let in_word = |c: char| c.is_alphanumeric() || matches!(c, '_' | '.');
        self.token = match self.rest.chars().next() {
            None => {
                self.line = last_line;
                Token::End
            }
            Some('"') => {
                let mut escaped = false;
                let length = self.rest.bytes().skip(1).position(|byte| {
                    let closes = byte == b'"' && !escaped;
                    escaped = byte == b'\\' && !escaped;
                    closes
                });
                let problem = "the file ends inside the quoted text that starts here";
                let length = length.ok_or_else(|| DumpError::new(self.line, problem, CUT_OFF))?;
                Token::Word(&self.take(length + 2)[1..=length])
            }
            Some('-') if self.rest.starts_with("->") => {
                self.take(2);
                Token::Arrow
            }
            Some(first) if in_word(first) => {
                let length = self.rest.find(|c| !in_word(c));
                Token::Word(self.take(length.unwrap_or(self.rest.len())))
            }
            Some(mark) => {
                self.take(mark.len_utf8());
                Token::Mark(mark)
            }
        };
        Ok(())
    }
}

/// A quoted value without the breaks that Graphviz puts in a long one.
pub(super) fn unbroken(value: &str) -> Cow<'_, str> {
    let mut value = Cow::Borrowed(value);
    for line_break in ["\\\n", "\\\r\n", "\\\r"] {
        if value.contains(line_break) {
            value = value.replace(line_break, "").into();
        }
    }
    value
}

/// The start of a piece of the file, fit for a message.
pub(super) fn quote(text: &str) -> String {
    match text.char_indices().nth(60) {
        Some((end, _)) => format!("{:?}…", &text[..end]),
        None => format!("{text:?}"),
    }
}
