package changes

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

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/relay/relay/format"
	"github.com/relay/relay/source/postgres/internal/pgoutput"
)

const (
	moneyOID = 790
	// unavailable stands for a large value that an update did not touch.
	unavailable = "__debezium_unavailable_value"
)

// appendDebezium writes a value as Debezium does on its default settings. One that it cannot parse is written as its text.
func (c *Column) appendDebezium(out []byte, value pgoutput.Value) []byte {
	switch {
	case value.State == pgoutput.Unchanged:
		return c.appendUnavailable(out)
	case value.State != pgoutput.Text:
		return append(out, "null"...)
	case c.Type.Delimiter == 0:
		return c.appendDebeziumScalar(out, value.Text)
	}
	text := value.Text
	if bytes.HasPrefix(text, []byte("[")) {
		_, text, _ = bytes.Cut(text, []byte("=")) // Debezium drops the bounds.
	}
	array, fits := appendArray(out, c.Type.Delimiter, text, func(out, element []byte) ([]byte, bool) { return c.appendDebeziumScalar(out, element), true })
	if fits {
		return array
	}
	return format.AppendJavaString(out, value.Text)
}

func (c *Column) appendDebeziumScalar(out, text []byte) []byte {
	var encoded []byte
	switch c.Type.Base {
	case pgtype.BoolOID, pgtype.Int2OID, pgtype.Int4OID, pgtype.Int8OID:
		return appendScalar(out, c.Type.Base, text)
	case pgtype.OIDOID:
		return appendScalar(out, pgtype.Int8OID, text)
	case pgtype.Float4OID, pgtype.Float8OID:
		encoded = appendJavaFloat(out, string(text))
	case pgtype.NumericOID:
		return appendDecimal(out, string(text), c.Detail.Modifier)
	case moneyOID:
		encoded = appendMoney(out, string(text))
	case pgtype.ByteaOID:
		if decoded, err := hex.AppendDecode(nil, bytes.TrimPrefix(text, []byte(`\x`))); err == nil {
			encoded = appendBase64(out, decoded)
		}
	case pgtype.BitOID, pgtype.VarbitOID:
		encoded = appendBits(out, string(text), c.Detail.Modifier)
	case pgtype.DateOID, pgtype.TimeOID, pgtype.TimetzOID, pgtype.TimestampOID, pgtype.TimestamptzOID, pgtype.IntervalOID:
		encoded = appendTemporal(out, c.Type.Base, string(text), c.Detail.Modifier)
	case pgtype.PointOID:
		encoded = appendPoint(out, string(text))
	default:
		if c.Detail.TypeName == "hstore" {
			encoded = appendHstore(out, text)
		}
	}
	if encoded == nil {
		return format.AppendJavaString(out, text)
	}
	return encoded
}

func (c *Column) appendUnavailable(out []byte) []byte {
	switch base, isArray := c.Type.Base, c.Type.Delimiter != 0; {
	case isArray && (base == pgtype.Int4OID || base == pgtype.Int8OID):
		out = append(out, '[')
		for _, char := range []byte(unavailable) {
			out = append(strconv.AppendInt(out, int64(char), 10), ',')
		}
		return append(out[:len(out)-1], ']')
	case isArray && base == pgtype.UUIDOID:
		return append(out, `["b68a35a7-17ad-35b3-af2a-ae46edb4545a"]`...) // The version 3 UUID of the usual text.
	case isArray:
		element := Column{Type: Type{Base: base}, Detail: c.Detail}
		return append(element.appendUnavailable(append(out, '[')), ']')
	case base == pgtype.ByteaOID:
		return appendBase64(out, []byte(unavailable))
	case c.Detail.TypeName == "hstore":
		return appendName(out, `{"`+unavailable+`":"`+unavailable+`"}`)
	}
	return appendName(out, unavailable)
}

// appendZero writes what stands for a NOT NULL column in an old row of which only the key is known.
func (c *Column) appendZero(out []byte) []byte {
	if c.Type.Delimiter != 0 {
		return append(out, "[]"...)
	}
	switch c.Type.Base {
	case pgtype.DateOID, pgtype.TimeOID, pgtype.TimestampOID, pgtype.IntervalOID:
		return append(out, '0')
	case pgtype.TimestamptzOID:
		return append(out, `"1970-01-01T00:00:00Z"`...)
	case pgtype.TimetzOID:
		return append(out, `"00:00:00Z"`...)
	case pgtype.PointOID:
		return appendPoint(out, "(0,0)")
	case pgtype.BoolOID, pgtype.Int2OID, pgtype.Int4OID, pgtype.Int8OID, pgtype.OIDOID, pgtype.Float4OID, pgtype.Float8OID,
		pgtype.NumericOID, moneyOID, pgtype.BitOID, pgtype.VarbitOID:
		return c.appendDebeziumScalar(out, []byte("0"))
	}
	return c.appendDebeziumScalar(out, nil)
}

func appendBase64(out, data []byte) []byte {
	return append(base64.StdEncoding.AppendEncode(append(out, '"'), data), '"')
}

// appendJavaFloat, like the other functions that parse, returns nil if it cannot: here for NaN and the infinities.
// Postgres has printed the fewest digits that will do, so those of a float4 survive being read as a float8.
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
	if out = append(out, digits...); !strings.Contains(digits, ".") {
		out = append(out, ".0"...)
	}
	if power, _ := strconv.Atoi(exponent); scientific {
		out = strconv.AppendInt(append(out, 'E'), int64(power), 10)
	}
	return out
}

// appendDecimal writes null for NaN and the infinities.
func appendDecimal(out []byte, text string, modifier int32) []byte {
	whole, fraction, _ := strings.Cut(text, ".")
	fraction = strings.TrimRight(fraction, "0")
	scale := len(fraction)
	if modifier >= 0 {
		scale = int((modifier - 4) & 0x7ff) // Debezium reads a scale of -1 as 2047.
	}
	digits := whole + fraction + strings.Repeat("0", max(0, scale-len(fraction)))
	unscaled, parsed := new(big.Int).SetString(digits, 10)
	switch {
	case !parsed:
		return append(out, "null"...)
	case modifier < 0:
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

// appendHstore writes a JSON object inside a string. The text is like `"a"=>"1", "b"=>NULL`.
func appendHstore(out, text []byte) []byte {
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
			object = appendString(object, element)
		}
		if text = bytes.TrimLeft(text[size:], "=>, "); isName {
			object = append(object, ':')
		} else if len(text) > 0 {
			object = append(object, ',')
		}
	}
	return format.AppendJavaString(out, append(object, '}'))
}
