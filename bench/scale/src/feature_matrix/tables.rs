//! Formats one matrix per interface, and the highest cost ratio of each feature.

use super::features::{FEATURES, Feature};
use crate::report::{Row, format_number, format_table};

pub struct Cell {
    pub interface: &'static str,
    pub store: &'static str,
    pub feature: &'static str,
    /// How many plain locks one op amounts to.
    pub lock_count: usize,
    pub callers: usize,
    /// Ops per second, or `None` if the trial failed.
    pub rate: Option<f64>,
}

impl Cell {
    pub fn describe_setup(&self) -> String {
        format!("{} x {}, {}", self.callers, self.interface, self.store)
    }

    /// The cost per lock, as a multiple of that of the feature `baseline` in the same setup.
    fn cost_ratio(&self, cells: &[Cell], baseline: &str) -> Option<f64> {
        let is_baseline =
            |it: &&Cell| it.feature == baseline && it.describe_setup() == self.describe_setup();
        Some(cells.iter().find(is_baseline)?.rate? / (self.rate? * self.lock_count as f64))
    }
}

pub fn format_tables(cells: &[Cell]) -> String {
    let mut text = String::new();
    for cells in cells.chunk_by(|a, b| a.interface == b.interface) {
        let columns: Vec<_> = cells.chunk_by(|a, b| a.store == b.store).collect();
        let mut header = vec![cells[0].interface];
        header.extend(columns.iter().map(|column| column[0].store));
        let rows = columns[0]
            .chunk_by(|a, b| a.feature == b.feature)
            .map(|row| {
                let feature = row[0].feature;
                let results = columns.iter().map(|column| format_rates(column, feature));
                std::iter::once(feature.into()).chain(results).collect()
            });
        text += &(format_table(&header, rows) + "\n");
    }
    text
}

fn format_rates(column: &[Cell], feature: &str) -> String {
    let cells = column.iter().filter(|cell| cell.feature == feature);
    let results = cells.map(|cell| cell.rate.map_or("failed".into(), format_number));
    results.collect::<Vec<_>>().join(" / ")
}

pub fn find_max_cost_ratios(cells: &[Cell]) -> Vec<Row> {
    let find_max = |(name, feature): &(&str, Feature)| {
        let baseline = Some(feature.baseline()).filter(|it| it != name)?;
        let own = cells.iter().filter(|cell| cell.feature == *name);
        let ratios = own.filter_map(|cell| Some((cell.cost_ratio(cells, baseline)?, cell)));
        ratios.max_by(|a, b| a.0.total_cmp(&b.0))
    };
    let mut ratios: Vec<_> = FEATURES.iter().filter_map(find_max).collect();
    ratios.sort_by(|a, b| b.0.total_cmp(&a.0));
    let row = |(cost_ratio, cell): (f64, &Cell)| {
        let value = format!("{}x ({})", format_number(cost_ratio), cell.describe_setup());
        Row::new(cell.feature, value).target("2x", cost_ratio <= 2.0)
    };
    ratios.into_iter().map(row).collect()
}
