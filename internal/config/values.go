package config

import (
	"encoding"
	"errors"
	"fmt"
	"math"
	"reflect"
	"regexp"
	"strconv"
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/relay/relay/internal/spec"
)

// Each error of this file completes a sentence that begins with the value: `"x" is …`.
var (
	errBool  = errors.New("neither true nor false; write one of those")
	errFloat = errors.New("not a number; write one like 0.5, or leave the key out")
	errSize  = errors.New("not a size above zero; write one like 512KiB or 32MiB, or leave the key out")
)

// setScalar parses a text into a value that is zero.
//
// A zero field means "the default", so a whole number, a size or a duration must be above zero.
// A pointer is nil when its key is left out, so it can also take zero, and negative whole numbers.
func setScalar(value reflect.Value, text string, isSize bool) error {
	if isSection(value.Type()) { // `tls: true` is a section with all its defaults.
		on, err := parseBool(text)
		if on {
			value.Set(reflect.New(value.Type().Elem()))
		}
		return err
	}
	isPointer := value.Kind() == reflect.Pointer
	if isPointer {
		value.Set(reflect.New(value.Type().Elem()))
		value = value.Elem()
	}
	switch {
	case parsesText(value.Type()):
		parser, _ := reflect.TypeAssert[encoding.TextUnmarshaler](value.Addr())
		if err := parser.UnmarshalText([]byte(text)); err != nil {
			return fmt.Errorf("not usable: %w", err)
		}
	case value.Kind() == reflect.String:
		value.SetString(text)
	case value.Kind() == reflect.Slice:
		value.SetBytes([]byte(text))
	case value.Kind() == reflect.Bool:
		on, err := parseBool(text)
		value.SetBool(on)
		return err
	case value.CanFloat():
		number, err := strconv.ParseFloat(withoutSeparators(text), value.Type().Bits())
		if err != nil || math.IsNaN(number) || math.IsInf(number, 0) {
			return errFloat
		}
		value.SetFloat(number)
	default:
		number, err := parseWholeNumber(text, value.Type(), isSize, isPointer)
		value.Set(reflect.ValueOf(number).Convert(value.Type()))
		return err
	}
	return nil
}

// zeroWithUnit matches 0, 0s and 0KiB.
var zeroWithUnit = regexp.MustCompile(`^\s*0\s*[a-zA-Z]*\s*$`)

// parseWholeNumber reads a duration, a size or a count that fits an integer type.
func parseWholeNumber(text string, t reflect.Type, isSize, isPointer bool) (int64, error) {
	least, most := integerRange(t)
	switch {
	case isPointer && zeroWithUnit.MatchString(text):
		return 0, nil
	case t == durationType:
		duration, err := spec.ParseDuration(text)
		return int64(duration), err
	case isSize:
		size, err := parseSize(text)
		if size > most && t.Kind() != reflect.Int {
			return 0, fmt.Errorf("too large; use at most %d bytes", most)
		}
		return size, err
	case isPointer:
		return parseCount(text, least, most)
	}
	return parseCount(text, 1, most)
}

// integerRange treats an int as 32 bits wide, so that a config is valid on every machine.
func integerRange(t reflect.Type) (least, most int64) {
	switch {
	case t.Kind() == reflect.Int:
		return math.MinInt32, math.MaxInt32
	case reflect.Zero(t).CanUint():
		return 0, math.MaxInt64 >> max(0, 63-t.Bits())
	}
	return math.MinInt64 >> (64 - t.Bits()), math.MaxInt64 >> (64 - t.Bits())
}

func parseBool(text string) (bool, error) {
	switch strings.ToLower(strings.TrimSpace(text)) {
	case "true", "yes", "on":
		return true, nil
	case "false", "no", "off":
		return false, nil
	}
	return false, errBool
}

func withoutSeparators(number string) string {
	return strings.ReplaceAll(strings.TrimSpace(number), "_", "")
}

// parseCount takes any of YAML's spellings, such as 1_000, 0x10 and 1e3. A leading zero does not mean octal.
func parseCount(text string, least, most int64) (int64, error) {
	const largestExactFloat = 1 << 53
	text = withoutSeparators(text)
	number, err := strconv.ParseInt(text, 0, 64)
	float, floatErr := strconv.ParseFloat(text, 64)
	if floatErr == nil && float == math.Trunc(float) && math.Abs(float) < largestExactFloat {
		number, err = int64(float), nil
	}
	if err != nil || number < least || number > most {
		return 0, fmt.Errorf("not a whole number from %d to %d; write one like 16, or leave the key out", least, most)
	}
	return number, nil
}

// parseSize takes KiB, MiB and GiB as powers of 1,024, and KB, MB and GB as powers of 1,000.
func parseSize(text string) (int64, error) {
	const largest = 1 << 40
	size, err := humanize.ParseBytes(withoutSeparators(text))
	// The library would read 1,5MiB as 15MiB.
	if err != nil || size < 1 || size > largest || strings.Contains(text, ",") {
		return 0, errSize
	}
	return int64(size), nil
}
