package outbox

import (
	"bytes"
	"cmp"
	"fmt"
	"math/big"
	"strconv"
	"strings"
	"time"
)

// usableTime is false for a time that RFC 3339 cannot write, and for the first day of year 1, which Go and .NET store for an unset time.
func usableTime(t time.Time) bool {
	const secondDayOfYear1, year10000 = -62135510400, 253402300800
	return t.Unix() >= secondDayOfYear1 && t.Unix() < year10000
}

// holdsTime reports whether a column of this kind can say when its row was written.
func (k Kind) holdsTime() bool {
	return k == timestamptzKind || k == timestampKind || k == numberKind || k == textKind || k == paddedKind
}

// NeedsZone reports whether created_at may hold times that name no zone.
func (c *Conversion) NeedsZone() bool { return c.kinds[CreatedAt].needsZone() }

func (k Kind) needsZone() bool { return k == timestampKind || k == textKind || k == paddedKind }

// longestTime is more bytes than any time has as text.
const longestTime = 64

// SetTime takes created_at as Postgres prints it. If that is no time, the row's Time is zero.
func (c *Conversion) SetTime(row *Row, text []byte) {
	switch kind := c.kinds[CreatedAt]; {
	case !kind.holdsTime() || text == nil:
	case kind == timestamptzKind || kind == timestampKind:
		c.setTimestamp(row, parsePrinted(text))
	default:
		if text = bytes.TrimRight(text, " "); len(text) < longestTime {
			row.Time = ParseTime(string(text), c.Zone)
		}
	}
}

// setTimestamp takes a timestamptz, or a timestamp that was read as if it were in UTC.
func (c *Conversion) setTimestamp(row *Row, value time.Time) {
	if row.Time = value; c.Zone != nil && c.kinds[CreatedAt] == timestampKind && usableTime(value) {
		row.Time = inZone(value, c.Zone)
		row.zoneOffset = value.Sub(row.Time)
	}
}

// timeValueSQL selects the column for setSelectedTime.
func (c Column) timeValueSQL() string {
	switch kind := c.kind(); {
	case c.IsTimestamp():
		return c.AsUTCSQL()
	case kind == numberKind:
		return c.SQL + "::text"
	case kind.holdsTime():
		// As a bytea, so that a byte that is not UTF-8 cannot fail the query.
		return fmt.Sprintf("convert_to(left(rtrim(%s::text), %d), getdatabaseencoding())", c.SQL, longestTime)
	}
	return "NULL::timestamptz"
}

// setSelectedTime is SetTime for the result of timeValueSQL, in binary form.
func (c *Conversion) setSelectedTime(row *Row, value []byte) {
	if kind := c.kinds[CreatedAt]; kind == timestamptzKind || kind == timestampKind || !kind.holdsTime() {
		c.setTimestamp(row, timestamp(value))
	} else {
		c.SetTime(row, value)
	}
}

// parsePrinted respells a timestamp in RFC 3339, for which Go has a much faster parser.
func parsePrinted(text []byte) (parsed time.Time) {
	date, clock, _ := bytes.Cut(bytes.TrimSuffix(text, []byte("+00")), []byte(" "))
	var buffer [len(time.RFC3339Nano)]byte
	if parsed.UnmarshalText(append(append(append(append(buffer[:0], date...), 'T'), clock...), 'Z')) != nil {
		return time.Time{}
	}
	return parsed
}

// ParseTime reads an ISO 8601 date and time, or a number that counts from 1970. It returns the zero time for anything else.
// The zone is for a text that names none, and nil is UTC.
func ParseTime(text string, zone *time.Location) time.Time {
	text = strings.TrimSpace(text)
	if !strings.Contains(text, ":") {
		return parseEpoch(text)
	}
	text = strings.Replace(text, " ", "T", 1)
	const layout = "2006-01-02T15:04:05"
	for _, offset := range [...]string{"Z07:00", "Z07", "Z0700", " Z07:00", " Z0700", " UTC", " Z0700 MST"} {
		if parsed, err := time.Parse(layout+offset, text); err == nil {
			return parsed.UTC()
		}
	}
	parsed, err := time.Parse(layout, text)
	if err != nil || !usableTime(parsed) {
		return time.Time{}
	}
	return inZone(parsed, cmp.Or(zone, time.UTC))
}

// epochUnits tell a number's unit from its size. Each covers the years from 1973 on, and seconds also those before.
var epochUnits = [...]struct {
	// below bounds the number's absolute value, and epoch is the number for 1970.
	below, perSecond, epoch int64
}{
	{below: 1e11, perSecond: 1},
	{below: 1e14, perSecond: 1e3},
	{below: 1e17, perSecond: 1e6},
	{below: 7e17, perSecond: 1e7, epoch: 621355968000000000}, // the ticks of .NET, which count from year 1
	{below: 9e18, perSecond: 1e9},
}

func parseEpoch(text string) time.Time {
	if strings.Contains(text, "e+") { // Postgres prints a large float with an exponent.
		if number, _, err := big.ParseFloat(text, 10, 128, big.ToNearestEven); err == nil && number.MantExp(nil) < 64 {
			text = number.Text('f', 9)
		}
	}
	whole, fraction, _ := strings.Cut(text, ".")
	count, err := strconv.ParseInt(whole, 10, 64)
	if err != nil || strings.Trim(fraction, "0123456789") != "" {
		return time.Time{}
	}
	billionths, _ := strconv.ParseInt((fraction + "000000000")[:9], 10, 64) // It has only digits.
	if whole[0] == '-' {
		billionths = -billionths
	}
	for _, unit := range epochUnits {
		if -unit.below < count && count < unit.below {
			count -= unit.epoch
			return time.Unix(count/unit.perSecond, (count%unit.perSecond*1e9+billionths)/unit.perSecond).UTC()
		}
	}
	return time.Time{}
}

// inZone returns the moment at which a zone's clocks show what the given time shows in UTC.
// If they show it twice, the result is the later moment, as in Postgres.
func inZone(clock time.Time, zone *time.Location) time.Time {
	offsetAt := func(moment time.Time) time.Duration {
		_, seconds := moment.In(zone).Zone()
		return time.Duration(seconds) * time.Second
	}
	if after := offsetAt(clock.Add(24 * time.Hour)); offsetAt(clock.Add(-after)) == after {
		return clock.Add(-after)
	}
	return clock.Add(-offsetAt(clock.Add(-24 * time.Hour)))
}

// AsUTCSQL is a timestamp column as a timestamptz. It takes one without a zone as UTC, which keeps the column's order.
func (c Column) AsUTCSQL() string {
	if c.kind() == timestampKind {
		return "(" + c.SQL + " AT TIME ZONE 'UTC')"
	}
	return c.SQL
}

// TimeSQL is the column as a timestamptz for comparisons in SQL, or "" if Postgres cannot safely read it as one.
// No value makes the expression fail.
func (c Column) TimeSQL() string {
	switch {
	case c.kind() == timestampKind && c.zone.location != nil:
		return fmt.Sprintf("(CASE WHEN %[1]s BETWEEN '0001-01-01' AND '9999-12-31' THEN %[1]s AT TIME ZONE %[2]s ELSE %[3]s END)", c.SQL, c.zone.sql, c.AsUTCSQL())
	case c.IsTimestamp():
		return c.AsUTCSQL()
	case c.kind() != numberKind:
		return ""
	}
	sql := fmt.Sprintf("(CASE WHEN %s IS NULL THEN NULL", c.SQL)
	for _, unit := range epochUnits {
		sql += fmt.Sprintf(" WHEN %[1]s > -%[2]d AND %[1]s < %[2]d THEN to_timestamp((%[1]s::numeric - %[3]d) / %[4]d)", c.SQL, unit.below, unit.epoch, unit.perSecond)
	}
	return sql + " ELSE timestamptz 'infinity' END)"
}
