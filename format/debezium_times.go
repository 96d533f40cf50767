package format

import (
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/relay/relay"
)

// What Debezium writes for infinity and for -infinity.
var (
	dateInfinities  = [2]int64{2146033979, -2147472691}
	milliInfinities = [2]int64{9223372036825200000, -9223372036832400000}
	microInfinities = [2]int64{math.MaxInt64, math.MinInt64}
)

// appendTemporal returns nil for a value that is to be written as its text.
func appendTemporal(out []byte, columnType relay.ColumnType, text string) []byte {
	kind := columnType.Kind
	// With up to three digits after the point, a time or a timestamp counts milliseconds and not microseconds.
	inMillis := columnType.Scale >= 0 && columnType.Scale <= 3
	if sign, infinite := strings.CutSuffix(text, "infinity"); infinite && kind != relay.KindTimestampTZ {
		infinities := microInfinities
		if kind == relay.KindDate {
			infinities = dateInfinities
		} else if inMillis {
			infinities = milliInfinities
		}
		return strconv.AppendInt(out, infinities[min(len(sign), 1)], 10)
	}
	if kind == relay.KindTime || kind == relay.KindTimeTZ {
		text = "1970-01-01 " + text
	}
	at, parsed := parseTimestamp(text)
	switch {
	case !parsed:
		return nil
	case kind == relay.KindTimeTZ:
		return at.AppendFormat(out, `"15:04:05.999999Z"`)
	case kind == relay.KindTimestampTZ:
		return appendZonedTimestamp(out, at, int(columnType.Scale))
	case kind == relay.KindDate:
		return strconv.AppendInt(out, at.Unix()/(24*60*60), 10)
	case inMillis:
		return strconv.AppendInt(out, at.UnixMilli(), 10)
	}
	return strconv.AppendInt(out, at.UnixMicro(), 10)
}

// appendZonedTimestamp writes so many digits after the point, or six if that is negative.
func appendZonedTimestamp(out []byte, at time.Time, digits int) []byte {
	layout := `2006-01-02T15:04:05.000000`
	if digits >= 0 && digits < 6 {
		layout = strings.TrimSuffix(layout[:len(layout)-6+digits], ".")
	}
	out = append(out, '"')
	if at.Year() > 9999 {
		out = append(out, '+')
	}
	return append(at.AppendFormat(out, layout), `Z"`...)
}

// parseTimestamp reads "2026-03-01", with or without " 12:34:56.78", "+02" and " BC".
// The time package reads only years of four digits.
func parseTimestamp(text string) (time.Time, bool) {
	text, ancient := strings.CutSuffix(text, " BC")
	date, clock, timed := strings.Cut(text, " ")
	year, month, day, parsed := threeNumbers(date, "-")
	if ancient {
		year = 1 - year
	}
	var micros int64
	if sign := strings.IndexAny(clock, "+-"); sign >= 0 {
		offset, valid := parseClock(clock[sign:])
		clock = clock[:sign]
		micros = -offset
		parsed = parsed && valid
	}
	if timed {
		sinceMidnight, valid := parseClock(clock)
		micros += sinceMidnight
		parsed = parsed && valid
	}
	return time.Date(int(year), time.Month(month), int(day), 0, 0, 0, 0, time.UTC).Add(time.Duration(micros) * time.Microsecond), parsed
}

// parseClock returns the microseconds in "-04:05:06.789", or in any beginning of it.
func parseClock(text string) (int64, bool) {
	clock, fraction, _ := strings.Cut(strings.TrimLeft(text, "+-"), ".")
	hours, minutes, seconds, parsed := threeNumbers(clock, ":")
	micros, err := strconv.ParseInt((fraction + "000000")[:6], 10, 64)
	micros += ((hours*60+minutes)*60 + seconds) * 1e6
	if strings.HasPrefix(text, "-") {
		micros = -micros
	}
	return micros, parsed && err == nil
}

// threeNumbers gives zero for those that are missing at the end.
func threeNumbers(text, separator string) (first, second, third int64, parsed bool) {
	var numbers [3]int64
	for i, more := 0, true; more; i++ {
		var part string
		part, text, more = strings.Cut(text, separator)
		number, err := strconv.ParseInt(part, 10, 64)
		if err != nil || i == len(numbers) {
			return 0, 0, 0, false
		}
		numbers[i] = number
	}
	return numbers[0], numbers[1], numbers[2], true
}

// appendInterval reads "-1 years -2 mons +3 days -04:05:06.789", and counts microseconds, with 30.4375 days to a month.
func appendInterval(out []byte, text string) []byte {
	const day, month = 86_400e6, 2_629_800e6
	var total int64
	for words := strings.Fields(text); len(words) > 0; words = words[min(2, len(words)):] {
		number, parsed := parseClock(words[0])
		unit := int64(1)
		if len(words) > 1 {
			_, err := fmt.Sscan(words[0], &number)
			unit = map[string]int64{"year": 12 * month, "mon": month, "day": day}[strings.TrimSuffix(words[1], "s")]
			parsed = err == nil && unit != 0
		}
		// An interval can be longer than 292,000 years.
		if !parsed || math.Abs(float64(total)+float64(number)*float64(unit)) >= math.MaxInt64 {
			return nil
		}
		total += number * unit
	}
	return strconv.AppendInt(out, total, 10)
}
