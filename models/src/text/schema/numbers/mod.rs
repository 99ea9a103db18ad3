//! The numbers that a schema admits.
//!
//! A client reads a number without a fraction as an exact integer, and any other as the nearest float. So each bound is
//! kept in both forms, and is inclusive in both: `exclusiveMaximum: 1` admits no 0.99999999999999999999, which would be
//! read as 1.

mod digits;

use std::ops::RangeInclusive;

use digits::Magnitude;
use serde_json::{Number, Value, json};

use super::cases::Part;
use super::{Enforced, Omissions, Origin};

/// An integer from here on may have been rounded to a float when the schema was parsed.
const ROUNDED_FROM: f64 = (1u64 << 63) as f64;
/// Bounds are cut to this size, so that they fit in an `i128`.
const LARGEST_BOUND: f64 = 1e36;
/// The digits of a number with a fraction, after its point.
const DECIMALS: u32 = 30;
/// The most digits that a `multipleOf` may have after its point.
const MAX_STEP_DECIMALS: u32 = 9;
/// llguidance holds the bounds of multiples as floats, which keep 15 digits.
const LARGEST_MULTIPLE: i128 = 999_999_999_999_999;
/// llguidance holds ten times the remainder of a `multipleOf` in 32 bits.
const LARGEST_STEP: i128 = 400_000_000;

/// A JSON number whose digits are limited, so that a model which repeats a digit still comes to its end. Nor can it
/// overflow a float.
const ANY_NUMBER: &str = concat!(
    r"-?(0|[1-9][0-9]{0,19})(\.[0-9]{1,20})?",
    r"|-?(0|[1-9][0-9]{0,7})(\.[0-9]{1,20})?[eE](-[0-9]{1,3}|\+?[0-2]?[0-9]{1,2})",
);

/// A lower bound, as the least integer and the least float that it admits. An upper bound is held as the lower bound of
/// the negated numbers.
#[derive(Clone, Copy)]
struct Bound {
    integer: i128,
    float: f64,
}

impl Bound {
    /// `sign` is 1 for a minimum and -1 for a maximum.
    fn new(limit: &Number, sign: i8, exclusive: bool) -> Enforced<Bound> {
        if let Some(integer) = limit.as_i128().map(|integer| integer * i128::from(sign)) {
            let least = integer + i128::from(exclusive);
            let nearest = integer as f64;
            let float = if (nearest as i128) < least { nearest.next_up() } else { nearest };
            return Ok(Bound { integer: least, float });
        }
        let given = limit.as_f64().unwrap_or_default() * f64::from(sign);
        let float = if exclusive || given.abs() >= ROUNDED_FROM { given.next_up() } else { given };
        if float > LARGEST_BOUND {
            return Err("a bound of more than 36 digits".into());
        }
        let float = float.max(-LARGEST_BOUND);
        Ok(Bound { integer: float.ceil() as i128, float })
    }

    fn tighter(self, other: Option<Bound>) -> Bound {
        let other = other.unwrap_or(self);
        Bound { integer: self.integer.max(other.integer), float: self.float.max(other.float) }
    }

    /// The bound in units of 10^-`decimals`, rounded up.
    fn scaled(self, decimals: u32) -> i128 {
        if decimals == 0 {
            return self.integer;
        }
        let magnitude = Magnitude::of(self.float.abs(), decimals, self.float > 0.0);
        let scaled = (magnitude.whole as i128).saturating_mul(10i128.pow(decimals));
        let scaled = scaled.saturating_add(magnitude.fraction as i128);
        if self.float < 0.0 { -scaled } else { scaled }
    }
}

/// `units` × 10^-`decimals`, exactly as it was written.
#[derive(Clone, Copy)]
struct Decimal {
    units: i128,
    decimals: u32,
}

impl Decimal {
    const ONE: Decimal = Decimal { units: 1, decimals: 0 };

    fn of(number: &Number) -> Option<Decimal> {
        if let Some(units) = number.as_i128() {
            return Some(Decimal { units, decimals: 0 });
        }
        let spelled = number.as_f64()?.to_string();
        let decimals = spelled.split_once('.').map_or(0, |(_, fraction)| fraction.len() as u32);
        let units = spelled.replace('.', "").parse().ok()?;
        (decimals <= MAX_STEP_DECIMALS).then_some(Decimal { units, decimals })
    }

    fn units_at(self, decimals: u32) -> Option<i128> {
        self.units.checked_mul(10i128.pow(decimals.checked_sub(self.decimals)?))
    }

    fn least_common_multiple(self, other: Decimal) -> Option<Decimal> {
        let mut decimals = self.decimals.max(other.decimals);
        let first = self.units_at(decimals)?;
        let second = other.units_at(decimals)?;
        let mut units = (first / greatest_common_divisor(first, second)).checked_mul(second)?;
        while decimals > 0 && units % 10 == 0 {
            units /= 10;
            decimals -= 1;
        }
        Some(Decimal { units, decimals })
    }

    fn to_json(self) -> Value {
        match self.decimals {
            0 => json!(self.units as i64),
            // Both are exact as floats, so their quotient is the float nearest to the decimal.
            _ => json!(self.units as f64 / 10u64.pow(self.decimals) as f64),
        }
    }
}

fn greatest_common_divisor(first: i128, second: i128) -> i128 {
    if second == 0 { first } else { greatest_common_divisor(second, first % second) }
}

/// A constant in the one form that equal numbers share: 1.0 becomes 1.
pub(super) fn exact(constant: &Number) -> Enforced<Number> {
    match constant.as_f64().filter(|_| constant.is_f64()) {
        Some(float) if float.abs() >= ROUNDED_FROM => Err("a constant number of more than 64 bits".into()),
        Some(float) if float.fract() == 0.0 => Ok((float as i64).into()),
        _ => Ok(constant.clone()),
    }
}

pub(in crate::text) struct Numbers {
    integers_only: bool,
    lower: Option<Bound>,
    negated_upper: Option<Bound>,
    /// The least common multiple of each `multipleOf`.
    step: Option<Decimal>,
    /// The last subschema that has narrowed them.
    origin: Origin,
}

/// How a grammar admits some numbers.
pub(in crate::text) enum NumberGrammar {
    Regex(String),
    /// A schema for llguidance, which alone can test for multiples. Its bounds are inclusive and exact as floats.
    Schema(Value),
}

impl Numbers {
    pub(super) fn all(integers_only: bool) -> Numbers {
        Numbers { integers_only, lower: None, negated_upper: None, step: None, origin: Origin::default() }
    }

    /// Applies the bounds of `part`, and with `keeps_multiples` its `multipleOf`.
    pub(super) fn narrow(&mut self, part: Part, keeps_multiples: bool) -> Enforced<()> {
        if self.step.is_none() && !part.is_constant {
            self.origin = Origin::of(part.value);
        }
        let sides = [
            (&mut self.lower, 1, "minimum", "exclusiveMinimum"),
            (&mut self.negated_upper, -1, "maximum", "exclusiveMaximum"),
        ];
        for (bound, sign, inclusive, exclusive) in sides {
            for keyword in [inclusive, exclusive] {
                // In draft 4, `exclusiveMinimum: true` makes `minimum` exclusive.
                let is_exclusive = keyword == exclusive || part.value[exclusive] == true;
                match part.keyword(keyword) {
                    Some(Value::Number(limit)) => *bound = Some(Bound::new(limit, sign, is_exclusive)?.tighter(*bound)),
                    Some(Value::Bool(_)) if keyword == exclusive => {}
                    Some(_) => return Err(format!("a malformed {keyword}")),
                    None => {}
                }
            }
        }
        if let Some(given) = part.keyword("multipleOf") {
            let step = given.as_number().and_then(Decimal::of).filter(|step| step.units > 0 && keeps_multiples);
            let common = match self.step.or(self.integers_only.then_some(Decimal::ONE)) {
                Some(earlier) => step.and_then(|step| step.least_common_multiple(earlier)),
                None => step,
            };
            self.step = Some(common.ok_or("this multipleOf")?);
        }
        Ok(())
    }

    /// Whether `number` is admitted. It must be in the form that [`exact`] returns.
    pub(super) fn contains(&self, number: &Number) -> bool {
        let admits = |bound: Bound, sign: i8| match number.as_i128() {
            Some(integer) => integer * i128::from(sign) >= bound.integer,
            None => number.as_f64().is_some_and(|float| float * f64::from(sign) >= bound.float),
        };
        let is_multiple = |step: Decimal| {
            let units = Decimal::of(number).and_then(|own| own.units_at(step.decimals));
            units.is_some_and(|units| units % step.units == 0)
        };
        !(self.integers_only && number.is_f64())
            && self.lower.is_none_or(|bound| admits(bound, 1))
            && self.negated_upper.is_none_or(|bound| admits(bound, -1))
            && self.step.is_none_or(is_multiple)
    }

    pub(super) fn is_empty(&self) -> bool {
        let Some((lower, negated_upper)) = self.lower.zip(self.negated_upper) else { return false };
        match self.step {
            Some(step) => self.multiples(step, i128::MAX).is_empty(),
            None => {
                lower.integer > -negated_upper.integer && (self.integers_only || lower.float > -negated_upper.float)
            }
        }
    }

    /// The factors by which `step` gives an admitted number of at most `largest` units.
    fn multiples(&self, step: Decimal, largest: i128) -> RangeInclusive<i128> {
        let negated_factor = |bound: Option<Bound>| {
            let least = bound.map_or(-largest, |bound| bound.scaled(step.decimals).max(-largest));
            (-least).div_euclid(step.units)
        };
        -negated_factor(self.lower)..=negated_factor(self.negated_upper)
    }

    pub fn grammar(&self, omissions: &mut Omissions) -> NumberGrammar {
        let is_whole = self.step.is_some_and(|step| step.units == 1 && step.decimals == 0);
        match self.step.filter(|_| !is_whole).map(|step| self.schema_of_multiples(step)) {
            Some(Ok(schema)) => return NumberGrammar::Schema(schema),
            Some(Err(what)) => omissions.add(what, self.origin),
            None => {}
        }
        let has_fractions = !self.integers_only && !is_whole;
        if has_fractions && self.lower.is_none() && self.negated_upper.is_none() {
            return NumberGrammar::Regex(ANY_NUMBER.into());
        }
        let mut regexes = self.spellings(0);
        if has_fractions {
            regexes.extend(self.spellings(DECIMALS));
        }
        if regexes.is_empty() {
            omissions.add(format!("a range of numbers that need more than {DECIMALS} decimals"), self.origin);
            regexes.push(ANY_NUMBER.into());
        }
        NumberGrammar::Regex(regexes.join("|"))
    }

    fn schema_of_multiples(&self, step: Decimal) -> Enforced<Value> {
        let factors = self.multiples(step, LARGEST_MULTIPLE);
        if factors.is_empty() || step.units > LARGEST_STEP {
            return Err("multipleOf for numbers this large".into());
        }
        let times = |factor: i128| Decimal { units: factor * step.units, ..step }.to_json();
        let schema = |factors: RangeInclusive<i128>| {
            json!({
                "type": if step.decimals == 0 { "integer" } else { "number" },
                "multipleOf": step.to_json(),
                "minimum": times(*factors.start()),
                "maximum": times(*factors.end()),
            })
        };
        // In a range across zero llguidance admits -0, which is read as a float.
        let (first, last) = factors.into_inner();
        let sides = [first..=last.min(-1), first.max(0)..=last];
        Ok(json!({ "anyOf": Vec::from_iter(sides.into_iter().filter(|side| !side.is_empty()).map(schema)) }))
    }

    /// Regexes for the admitted numbers that have at most this many decimals.
    fn spellings(&self, decimals: u32) -> Vec<String> {
        let mut regexes = Vec::new();
        let sides = [("", self.lower, self.negated_upper), ("-", self.negated_upper, self.lower)];
        // On either side of zero, one bound is the least magnitude and the other, negated, is the greatest.
        for (sign, near, far) in sides {
            let is_positive = |bound: Bound| if decimals == 0 { bound.integer > 0 } else { bound.float > 0.0 };
            let magnitude = |bound: Bound, round_up| match decimals {
                0 => Magnitude { whole: bound.integer.unsigned_abs(), fraction: 0 },
                _ => Magnitude::of(bound.float.abs(), decimals, round_up),
            };
            if far.is_some_and(is_positive) {
                continue;
            }
            let least = match near.filter(|&bound| is_positive(bound)) {
                Some(bound) => magnitude(bound, true),
                None => Magnitude { whole: u128::from(sign == "-" && decimals == 0), fraction: 0 },
            };
            let greatest = far.map(|bound| magnitude(bound, false));
            // Zero needs no second spelling with a sign.
            let is_only_zero = greatest == Some(Magnitude { whole: 0, fraction: 0 });
            if greatest.is_none_or(|greatest| least <= greatest) && !(sign == "-" && is_only_zero) {
                regexes.push(format!("{sign}({})", digits::between(least, greatest, decimals)));
            }
        }
        regexes
    }
}
