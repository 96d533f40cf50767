package format

import (
	"bytes"
	"encoding/base64"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"math"
	"math/big"
	"slices"
	"strconv"
	"strings"

	"github.com/relay/relay"
)

// unavailable stands for a large value that an update did not touch.
const unavailable = "__debezium_unavailable_value"

// appendDebeziumValue writes a value as Debezium does on its default settings. A value that cannot be parsed is written as its text.
func appendDebeziumValue(out []byte, columnType relay.ColumnType, value relay.Value) []byte {
	switch {
	case value.State == relay.ValueUnchanged:
		return appendUnavailable(out, columnType)
	case value.State != relay.ValueText:
		return append(out, "null"...)
	case columnType.Delimiter == 0:
		return appendDebeziumScalar(out, columnType, value.Text)
	}
	text := value.Text
	if bytes.HasPrefix(text, []byte("[")) {
		_, text, _ = bytes.Cut(text, []byte("=")) // Debezium drops the bounds.
	}
	array, fits := appendArray(out, columnType.Delimiter, text, func(out, element []byte) ([]byte, bool) {
		return appendDebeziumScalar(out, columnType, element), true
	})
	if fits {
		return array
	}
	return appendJavaString(out, value.Text)
}

func appendDebeziumScalar(out []byte, columnType relay.ColumnType, text []byte) []byte {
	// The functions that set encoded return nil for a text that they cannot parse.
	var encoded []byte
	switch columnType.Kind {
	case relay.KindBool:
		return appendScalar(out, relay.KindBool, text)
	case relay.KindInt16, relay.KindInt32, relay.KindInt64, relay.KindObjectID:
		return appendScalar(out, relay.KindInt64, text)
	case relay.KindDecimal:
		return appendDecimal(out, string(text), columnType.Scale)
	case relay.KindFloat32, relay.KindFloat64:
		encoded = appendJavaFloat(out, string(text))
	case relay.KindMoney:
		encoded = appendMoney(out, string(text))
	case relay.KindBytes:
		if decoded, err := hex.AppendDecode(nil, bytes.TrimPrefix(text, []byte(HexPrefix))); err == nil {
			encoded = appendBase64(out, decoded)
		}
	case relay.KindBits:
		encoded = appendBits(out, string(text), columnType.Precision)
	case relay.KindDate, relay.KindTime, relay.KindTimeTZ, relay.KindTimestamp, relay.KindTimestampTZ:
		encoded = appendTemporal(out, columnType, string(text))
	case relay.KindInterval:
		encoded = appendInterval(out, string(text))
	case relay.KindPoint:
		encoded = appendPoint(out, string(text))
	case relay.KindMap:
		encoded = appendMap(out, text)
	case relay.KindText, relay.KindJSON, relay.KindUUID:
	}
	if encoded == nil {
		return appendJavaString(out, text)
	}
	return encoded
}

// appendUnavailable writes Debezium's placeholder for the column's type.
func appendUnavailable(out []byte, columnType relay.ColumnType) []byte {
	kind := columnType.Kind
	isArray := columnType.Delimiter != 0
	switch {
	case isArray && (kind == relay.KindInt32 || kind == relay.KindInt64):
		out = append(out, '[')
		for _, char := range []byte(unavailable) {
			out = append(strconv.AppendInt(out, int64(char), 10), ',')
		}
		return append(out[:len(out)-1], ']')
	case isArray && kind == relay.KindUUID:
		return append(out, `["b68a35a7-17ad-35b3-af2a-ae46edb4545a"]`...) // The version 3 UUID of the usual text.
	case isArray:
		out = appendUnavailable(append(out, '['), relay.ColumnType{Kind: kind})
		return append(out, ']')
	case kind == relay.KindBytes:
		return appendBase64(out, []byte(unavailable))
	case kind == relay.KindMap:
		return appendJavaText(out, `{"`+unavailable+`":"`+unavailable+`"}`)
	}
	return appendJavaText(out, unavailable)
}

// appendZero writes what stands for a NOT NULL column in an old row of which only the key is known.
func appendZero(out []byte, columnType relay.ColumnType) []byte {
	if columnType.Delimiter != 0 {
		return append(out, "[]"...)
	}
	switch columnType.Kind {
	case relay.KindDate, relay.KindTime, relay.KindTimestamp, relay.KindInterval:
		return append(out, '0')
	case relay.KindTimestampTZ:
		return append(out, `"1970-01-01T00:00:00Z"`...)
	case relay.KindTimeTZ:
		return append(out, `"00:00:00Z"`...)
	case relay.KindPoint:
		return appendPoint(out, "(0,0)")
	case relay.KindBool, relay.KindInt16, relay.KindInt32, relay.KindInt64, relay.KindObjectID, relay.KindFloat32, relay.KindFloat64,
		relay.KindDecimal, relay.KindMoney, relay.KindBits:
		return appendDebeziumScalar(out, columnType, []byte("0"))
	default:
		return appendDebeziumScalar(out, columnType, nil)
	}
}

func appendBase64(out, data []byte) []byte {
	return append(base64.StdEncoding.AppendEncode(append(out, '"'), data), '"')
}

// appendJavaFloat returns nil for NaN and the infinities.
// The database has printed the fewest digits that will do, so those of a float4 survive being read as a float8.
func appendJavaFloat(out []byte, text string) []byte {
	number, err := strconv.ParseFloat(text, 64)
	if err != nil || math.IsNaN(number) || math.IsInf(number, 0) {
		return nil
	}
	notation := byte('E')
	if size := math.Abs(number); size == 0 || size >= 1e-3 && size < 1e7 {
		notation = 'f'
	}
	digits, exponent, scientific := strings.Cut(strconv.FormatFloat(number, notation, -1, 64), "E")
	out = append(out, digits...)
	if !strings.Contains(digits, ".") {
		out = append(out, ".0"...)
	}
	if scientific {
		power, _ := strconv.Atoi(exponent) // FormatFloat wrote it.
		out = strconv.AppendInt(append(out, 'E'), int64(power), 10)
	}
	return out
}

// appendDecimal writes null for NaN and the infinities.
func appendDecimal(out []byte, text string, declaredScale int32) []byte {
	whole, fraction, _ := strings.Cut(text, ".")
	fraction = strings.TrimRight(fraction, "0")
	scale := len(fraction)
	if declaredScale >= 0 {
		scale = int(declaredScale)
	}
	digits := whole + fraction + strings.Repeat("0", max(0, scale-len(fraction)))
	unscaled, parsed := new(big.Int).SetString(digits, 10)
	switch {
	case !parsed:
		return append(out, "null"...)
	case declaredScale < 0:
		return append(appendUnscaled(fmt.Appendf(out, `{"scale":%d,"value":`, scale), unscaled), '}')
	}
	return appendUnscaled(out, unscaled)
}

// appendUnscaled writes the fewest bytes of big-endian two's complement.
func appendUnscaled(out []byte, number *big.Int) []byte {
	negative := number.Sign() < 0
	if negative {
		number.Not(number)
	}
	data := number.FillBytes(make([]byte, number.BitLen()/8+1))
	for i := range data {
		if negative {
			data[i] = ^data[i]
		}
	}
	return appendBase64(out, data)
}

// appendMoney gives the amount in the currency's smallest unit, whatever signs lc_monetary puts around it.
func appendMoney(out []byte, text string) []byte {
	amount, parsed := new(big.Int).SetString(strings.Map(func(char rune) rune {
		if char < '0' || char > '9' {
			return -1
		}
		return char
	}, text), 10)
	if !parsed {
		return nil
	}
	if strings.ContainsAny(text, "-(") {
		amount.Neg(amount)
	}
	return appendUnscaled(out, amount)
}

// appendBits writes a single bit as a boolean, and more as a little-endian number.
func appendBits(out []byte, text string, length int32) []byte {
	if length == 1 {
		return strconv.AppendBool(out, text == "1")
	}
	number, parsed := new(big.Int).SetString("0"+text, 2)
	if !parsed {
		return nil
	}
	data := number.Bytes()
	slices.Reverse(data)
	return appendBase64(out, data)
}

func appendPoint(out []byte, text string) []byte {
	x, y, _ := strings.Cut(strings.Trim(text, "()"), ",")
	wkb := []byte{1, 1, 0, 0, 0} // Little-endian, and a point.
	for _, part := range [][2]string{{`{"x":`, x}, {`,"y":`, y}} {
		if out = appendJavaFloat(append(out, part[0]...), part[1]); out == nil {
			return nil
		}
		number, _ := strconv.ParseFloat(part[1], 64) // It has just been parsed.
		wkb = binary.LittleEndian.AppendUint64(wkb, math.Float64bits(number))
	}
	return append(appendBase64(append(out, `,"wkb":`...), wkb), `,"srid":null}`...)
}

// appendMap writes a JSON object inside a string. The text is like `"a"=>"1", "b"=>NULL`.
func appendMap(out, text []byte) []byte {
	object := []byte{'{'}
	for isName := true; len(text) > 0 || !isName; isName = !isName {
		if len(text) == 0 {
			return nil
		}
		element, size, null := cutElement(text, ',')
		if size == 0 {
			return nil
		}
		if null {
			object = append(object, "null"...)
		} else {
			object = AppendString(object, element)
		}
		text = bytes.TrimLeft(text[size:], "=>, ")
		if isName {
			object = append(object, ':')
		} else if len(text) > 0 {
			object = append(object, ',')
		}
	}
	return appendJavaString(out, append(object, '}'))
}
