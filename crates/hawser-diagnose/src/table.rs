//! Tables of text, in columns.

use crate::printable;

/// A column whose heading begins with `>` is aligned to the right.
pub fn aligned(headings: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let top = Vec::from_iter(headings.iter().map(|heading| heading.trim_start_matches('>').to_owned()));
    let safe = rows.map(|row| Vec::from_iter(row.iter().map(|cell| printable(cell).into_owned())));
    let rows = Vec::from_iter([top].into_iter().chain(safe));
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    // A formatter takes no greater width.
    let widths = Vec::from_iter((0..headings.len()).map(|column| width(column).min(u16::MAX.into())));
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(headings).zip(&widths).map(|((cell, heading), &width)| {
            if heading.starts_with('>') { format!("{cell:>width$}") } else { format!("{cell:width$}") }
        });
        Vec::from_iter(cells).join("  ").trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}
