package outboxrow

import (
	"cmp"
	"math/big"
	"strconv"
	"strings"
	"time"
)

// UsableTime is false for a time that RFC 3339 cannot write, and for the first day of year 1, which Go and .NET store for an unset time.
func UsableTime(t time.Time) bool {
	const secondDayOfYear1, year10000 = -62135510400, 253402300800
	return t.Unix() >= secondDayOfYear1 && t.Unix() < year10000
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
	if err != nil || !UsableTime(parsed) {
		return time.Time{}
	}
	return InZone(parsed, cmp.Or(zone, time.UTC))
}

// EpochUnit is a unit in which a number can count time.
type EpochUnit struct {
	// Below bounds the absolute value of a number in this unit, and Epoch is the number for 1970.
	Below, PerSecond, Epoch int64
}

// EpochUnits tell a number's unit from its size. Each covers the years from 1973 on, and seconds also those before.
var EpochUnits = [...]EpochUnit{
	{Below: 1e11, PerSecond: 1},
	{Below: 1e14, PerSecond: 1e3},
	{Below: 1e17, PerSecond: 1e6},
	{Below: 7e17, PerSecond: 1e7, Epoch: 621355968000000000}, // the ticks of .NET, which count from year 1
	{Below: 9e18, PerSecond: 1e9},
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
	for _, unit := range EpochUnits {
		if -unit.Below < count && count < unit.Below {
			count -= unit.Epoch
			return time.Unix(count/unit.PerSecond, (count%unit.PerSecond*1e9+billionths)/unit.PerSecond).UTC()
		}
	}
	return time.Time{}
}

// InZone returns the moment at which a zone's clocks show what the given time shows in UTC.
// If they show it twice, the result is the later moment, as in Postgres.
func InZone(clock time.Time, zone *time.Location) time.Time {
	offsetAt := func(moment time.Time) time.Duration {
		_, seconds := moment.In(zone).Zone()
		return time.Duration(seconds) * time.Second
	}
	if after := offsetAt(clock.Add(24 * time.Hour)); offsetAt(clock.Add(-after)) == after {
		return clock.Add(-after)
	}
	return clock.Add(-offsetAt(clock.Add(-24 * time.Hour)))
}
