//! A regex for the decimal spellings of the numbers in a range, with no sign and no exponent.

/// The most digits before the point where there is no upper bound. They hold any 64-bit integer, and a model that
/// repeats a digit soon comes to their end.
const MAX_WHOLE_DIGITS: usize = 20;

/// A number that is not negative. Its fraction counts units of the last decimal.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Magnitude {
    pub whole: u128,
    pub fraction: u128,
}

impl Magnitude {
    /// The shortest decimal that is read as `float`, rounded up or down to this many decimals.
    pub fn of(float: f64, decimals: u32, round_up: bool) -> Magnitude {
        let spelled = float.to_string();
        let digits = spelled.split_once('.').map_or(&[][..], |(_, digits)| digits.as_bytes());
        let digit = |place: usize| digits.get(place).map_or(0, |digit| u128::from(digit - b'0'));
        let cut = (0..decimals as usize).fold(0, |sum, place| 10 * sum + digit(place));
        let fraction = cut + u128::from(round_up && digits.len() > decimals as usize);
        let one = 10u128.pow(decimals);
        Magnitude { whole: float as u128 + fraction / one, fraction: fraction % one }
    }

    fn whole_digits(self) -> usize {
        self.whole.to_string().len()
    }

    fn digits(self, decimals: usize) -> Vec<u8> {
        let fraction = if decimals == 0 { String::new() } else { format!("{:0decimals$}", self.fraction) };
        format!("{}{fraction}", self.whole).into_bytes()
    }
}

/// A regex for the numbers from `least` to `greatest`, both included. `least` must not be above `greatest`.
pub(super) fn between(least: Magnitude, greatest: Option<Magnitude>, decimals: u32) -> String {
    let decimals = decimals as usize;
    let shortest = least.whole_digits();
    let longest = greatest.map_or(MAX_WHOLE_DIGITS.max(shortest + 1) + 1, Magnitude::whole_digits);
    let low = least.digits(decimals);
    let high = greatest.map(|greatest| greatest.digits(decimals));
    let layout = Layout { whole: shortest, decimals };
    if shortest == longest {
        return layout.rest(0, Some(&low), high.as_deref());
    }
    // There are up to three groups: numbers as long as `least`, longer ones, and those as long as `greatest`.
    let mut alternatives = vec![layout.rest(0, Some(&low), None)];
    if shortest + 1 < longest {
        let fraction = layout.repeated("[0-9]", shortest);
        alternatives.push(format!("[1-9][0-9]{{{shortest},{}}}{fraction}", longest - 2));
    }
    if let Some(high) = high {
        let power_of_ten = Magnitude { whole: 10u128.pow(longest as u32 - 1), fraction: 0 }.digits(decimals);
        alternatives.push(Layout { whole: longest, decimals }.rest(0, Some(&power_of_ten), Some(&high)));
    }
    alternatives.join("|")
}

/// The places before and after the point. Those after it may be left out from the end, and then count as zeros.
#[derive(Clone, Copy)]
struct Layout {
    whole: usize,
    decimals: usize,
}

impl Layout {
    /// A regex for the digits from `place` on. A bound is passed only while all the digits before `place` equal its
    /// own, because after any other digit it constrains nothing.
    fn rest(self, place: usize, low: Option<&[u8]>, high: Option<&[u8]>) -> String {
        let rest_is = |bound: &[u8], digit: u8| bound[place..].iter().all(|&own| own == digit);
        let low = low.filter(|low| !rest_is(low, b'0'));
        let high = high.filter(|high| !rest_is(high, b'9'));
        match (low, high) {
            (None, None) => return self.repeated("[0-9]", place),
            (None, Some(high)) if rest_is(high, b'0') => return self.repeated("0", place),
            _ => {}
        }
        let first = low.map_or(b'0', |low| low[place]);
        let last = high.map_or(b'9', |high| high[place]);
        let starting = |digit: u8, low, high| format!("{}{}", char::from(digit), self.rest(place + 1, low, high));
        let mut alternatives = Vec::new();
        if first == last {
            alternatives.push(starting(first, low, high));
        } else {
            if low.is_some() {
                alternatives.push(starting(first, low, None));
            }
            if high.is_some() {
                alternatives.push(starting(last, None, high));
            }
            let free_first = char::from(first + u8::from(low.is_some()));
            let free_last = char::from(last - u8::from(high.is_some()));
            if free_first <= free_last {
                alternatives.push(format!("[{free_first}-{free_last}]{}", self.repeated("[0-9]", place + 1)));
            }
        }
        let digits = alternatives.join("|");
        let optional = if place >= self.whole && low.is_none() { "?" } else { "" };
        if place == self.whole { format!(r"(\.({digits})){optional}") } else { format!("({digits}){optional}") }
    }

    /// A digit of `class` in each place from `place` on.
    fn repeated(self, class: &str, place: usize) -> String {
        let Layout { whole, decimals } = self;
        if place > whole {
            return format!("{class}{{0,{}}}", whole + decimals - place);
        }
        let before = if place < whole { format!("{class}{{{}}}", whole - place) } else { String::new() };
        if decimals == 0 { before } else { format!(r"{before}(\.{class}{{1,{decimals}}})?") }
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng, rngs::StdRng};
    use regex_automata::meta::Regex;

    use super::*;

    #[test]
    fn a_range_admits_each_spelling_of_its_numbers_and_of_no_others() {
        let random = &mut StdRng::seed_from_u64(0);
        for round in 0..60 {
            let mut hundredths = || random.random_range(0..12_000u128) / [1, 10, 100][random.random_range(0..3)];
            let mut ends = [hundredths(), hundredths()];
            ends.sort();
            let [least, greatest] = ends.map(|end| Magnitude { whole: end / 100, fraction: end % 100 });
            let is_bounded = round % 4 > 0;
            let regex = between(least, is_bounded.then_some(greatest), 2);
            let compiled = Regex::new(&format!("^({regex})$")).unwrap();
            for value in 0..12_000 {
                let is_inside = ends[0] <= value && (value <= ends[1] || !is_bounded);
                let long = format!("{}.{:02}", value / 100, value % 100);
                let short = long.trim_end_matches('0').trim_end_matches('.');
                assert_eq!(compiled.is_match(&long), is_inside, "{long} in {ends:?}: {regex}");
                assert_eq!(compiled.is_match(short), is_inside, "{short} in {ends:?}: {regex}");
                assert!(!compiled.is_match(&format!("0{short}")), "0{short}: {regex}");
            }
        }
    }
}
