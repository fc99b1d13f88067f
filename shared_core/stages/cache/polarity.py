"""Finding the words that reverse a text's meaning while hardly changing its characters.

Two texts are compared only if they have the same negations (with the words that they negate) and
the same numbers in the same order, and neither uses the opposite of a word in the other. The word
lists cover English and Chinese.
"""

import re
from functools import lru_cache

_NEGATIONS = re.compile(
    "not?|never|none|nobody|nothing|nowhere|neither|nor|without|cannot|nope|hardly|barely|.+n't"
    "|(?:ca|do|does|did|wo|would|could|should|is|are|was|were|has|have|had|ai|must|need|sha)nt"
)
_APOSTROPHE = re.compile(r"n(?:[’‘ʼ`´]| \u0301?)t\b")
_FILLERS = {"a", "an", "the", "my", "be", "been", "yet", "even", "really"}
_NEGATED = re.compile(
    r"(?:un(?!der|til|less|i[tvoqf])|dis|non|anti|mis(?!s))[a-z]{3,}|(?!unless).{3,}less$"
)
_CHINESE_NEGATION = "[不没沒无無非未别別莫勿否甭].?"

_NUMBERS = re.compile(
    "zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|hundred|thousand"
    "|(?:twen|thir|four|for|fif|six|seven|eigh|nine)(?:teen|ty)|half|dozen|once|twice|double|triple"
    "|[mb]illion|first|second|third|(?:four|fif|six|seven|eigh|nin|ten|eleven|twelf)th|.+t(?:een|ie)th"
    "|(?:ten|dozen|hundred|thousand|[mb]illion)s|minus|quarter"
)
_NUMERAL = (
    r"(?:(?<![a-z0-9])[-+−][$€£¥]?|[负負])?\.?\d+(?:[.,:]\d+)*(?:[kmb]\b|%)?"
    "|[负負]?[零〇一二两兩三四五六七八九十百千万萬亿億半俩仨壹贰叁肆伍陆柒捌玖拾佰仟]+"
)
_AMBIGUOUS_NUMBERS = {"one", "once", "first", "一"}
"""Ignored if nothing else in the text must match, as in "a new one".

A text that has any other number in their place still counts as different.
"""

# Each line is a pair of opposites. At most 32 fit, as each takes two bits of a 64-bit integer.
_OPPOSITES = """
on enable activate start 开 開 启 啟 | off disable deactivate stop 关 關 闭 閉
enable activate open start begin resume restore 恢复 恢復 | disable deactivate close shut stop end pause suspend 停
up increase raise high higher upgrade 上 升 高 增 涨 漲 | down decrease reduce low lower downgrade 下 降 低 减 減 跌
in inside enter login signin incoming inbound import 进 進 入 登录 登錄 | out outside exit logout signout outgoing outbound export 出 注销 註銷
to into toward | from
more most max maximum many 多 | less least min minimum few fewer 少
before early earlier previous last 前 早 | after late later next 后 後 晚
above over overcharge overpaid | below under undercharge underpaid
add include attach create link join 加 绑定 綁定 | remove delete exclude detach leave 删 刪 移除 解绑 解綁
large larger big bigger long longer 大 长 長 | small smaller short shorter 小 短
fast faster quick 快 | slow slower 慢
cheap cheaper free 便宜 免费 免費 | expensive paid 贵 貴 收费 收費
hot warm 热 熱 | cold cool 冷
left 左 | right 右
new 新 | old 旧 舊
buy bought 买 買 | sell sold 卖 賣
send sent upload push pay lend lent 发 發 付 借 | receive download pull borrow 收 还 還
deposit credit 存 充值 | withdraw withdrew withdrawal debit 取款 取钱 取錢 提现 提現
arrive arrival 到达 到達 | depart departure 离开 離開
accept approve allow permit agree grant yes 同意 接受 允许 允許 批准 | reject deny decline refuse forbid ban block oppose 反对 反對 拒 禁
confirm keep book renew 确认 確認 保留 预订 預訂 | cancel revoke 取消 撤销 撤銷 退订 退訂
lock freeze froze frozen 冻结 凍結 锁定 鎖定 | thaw release 解冻 解凍 解锁 解鎖
show visible public 显示 顯示 | hide hidden invisible private 隐藏 隱藏
succeed success successful successfully pass work 成功 | fail failure broke broken 失败 失敗
win won find found gain profit 赢 贏 | lose lost loss 输 輸 丢 丟
good better best great excellent positive nice 好 | bad worse worst terrible awful poor negative 坏 壞 差
like love enjoy happy glad 喜欢 喜歡 爱 愛 | hate sad angry 讨厌 討厭 恨
true correct right accurate real genuine 真 对 對 | false incorrect wrong inaccurate fake 假 错 錯
valid eligible legal active possible complete regular | invalid ineligible illegal inactive impossible incomplete irregular
safe secure 安全 | dangerous insecure risky 危险 危險
sufficient enough relevant direct able | insufficient irrelevant indirect
always often all 总是 總是 | sometimes rarely seldom some 偶尔 偶爾
"""  # noqa: E501

LOW_BITS = 0x5555_5555_5555_5555
"""The lower bit of each pair."""


def _bits_by_word() -> dict[str, int]:
    """Map each word of `_OPPOSITES`, and its regular inflections, to its bits."""
    bits: dict[str, int] = {}
    halves = [half for line in _OPPOSITES.strip().splitlines() for half in line.split("|")]
    for bit, half in enumerate(halves):
        for word in half.split():
            forms = {word}
            if word.isascii() and len(word) > 2:
                stems = word, word + word[-1], word.removesuffix("e"), word[:-1] + "i"
                forms |= {word + "s", *(s + end for s in stems for end in ("es", "ed", "ing"))}
            for form in forms:
                bits[form] = bits.get(form, 0) | 1 << bit
    return bits


_BITS = _bits_by_word()
_CHINESE_ANTONYMS = sorted((word for word in _BITS if not word.isascii()), key=len, reverse=True)
_TOKEN = re.compile(
    "|".join([r"[a-z]+(?:'[a-z]+)?", _NUMERAL, _CHINESE_NEGATION, *_CHINESE_ANTONYMS])
)


@lru_cache(20_000)
def _classify(token: str) -> tuple[int, bool, bool]:
    """Return a token's antonym bits, whether it negates the next, and whether it must match."""
    bits, negates = _BITS.get(token, 0), bool(_NEGATIONS.fullmatch(token))
    is_word = bits or "a" <= token[0] <= "z"
    must_match = negates or not is_word or _NUMBERS.fullmatch(token) or _NEGATED.match(token)
    return bits, negates, bool(must_match)


def polarity(text: str) -> tuple[str, int]:
    """Return the polarity of a case-folded text.

    That is a string that must be equal for another text to be similar, and a bit for each side of a
    pair of opposites that the text uses.
    """
    tokens = _TOKEN.findall(_APOSTROPHE.sub("n't", text))
    required, antonym_bits, keep_next = [], 0, False
    has_route = "from" in tokens and "to" in tokens[tokens.index("from") :]
    for token in tokens:
        bits, negates, must_match = _classify(token[:40])
        antonym_bits |= bits
        if token in _FILLERS:
            continue
        if must_match or keep_next:
            required.append("not" if negates else token)
        keep_next = negates or (has_route and token in ("from", "to"))
    if _AMBIGUOUS_NUMBERS.issuperset(required):
        required.clear()
    # If a text uses both sides of a pair, order matters: "buy A, sell B" is not "sell A, buy B".
    if both_sides := (antonym_bits & antonym_bits >> 1 & LOW_BITS) * 3:
        required += [str(bits) for token in tokens if (bits := _BITS.get(token, 0) & both_sides)]
    return " ".join(required), antonym_bits
